"""Reading CSV and TSV files, with a header or without one."""

from itertools import islice
from pathlib import Path

from asr.corpora.sources.cells import DELIMITERS, rows_of, split_line, split_records
from asr.corpora.sources.columns import Columns
from asr.corpora.sources.lists import read_list
from asr.corpora.sources.rows import Rereadable, Source, has_audio_suffix, numbered

_TITLE_LINES = 30  # the header must be among this many lines at the top


def read_table(path: Path, lines: list[str], columns: Columns) -> Source:
    """Read a table, finding its separator and its header, which may stand below a title or be absent."""
    top = [(number, lines[number - 1]) for number, _ in islice(numbered(lines), _TITLE_LINES)]
    for number, line in top:
        for delimiter in DELIMITERS:
            if _is_header(split_line(line, delimiter), columns):
                return _with_header(path, lines, number, delimiter, columns)
    return read_list(path, lines, top, columns)


def _is_header(cells: list[str], columns: Columns) -> bool:
    # Where columns are given by number, a row that happens to hold those numbers must not pass for the header.
    is_row = columns.are_numbered and any(map(has_audio_suffix, cells))
    return columns.has_audio_and_text(cells) and not is_row


def _with_header(path: Path, lines: list[str], header_number: int, delimiter: str, columns: Columns) -> Source:
    names = split_line(lines[header_number - 1], delimiter)
    columns.check(f"{path}:{header_number}", names)
    # Tables that were joined with cat repeat their header.
    header = names
    records = Rereadable(lambda: (each for each in split_records(lines, header_number, delimiter) if each[1] != header))
    while delimiter == "," and not names[-1]:  # a spare column would catch the text after a comma
        names = names[:-1]
    return Source("a table", path, [path], rows_of(path, names, records, columns))
