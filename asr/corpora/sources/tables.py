"""Reading CSV and TSV files with a header, and lists without one, such as LJSpeech's metadata.csv."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import multimode

from asr.corpora.sources.columns import Columns, plain_name, row_of
from asr.corpora.sources.locate import Locator
from asr.corpora.sources.rows import Row, Source, has_audio_suffix, numbered
from asr.errors import UserError

_DELIMITERS = "\t|;,"
_TITLE_LINES = 30  # the header must be among this many lines at the top
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

_Record = tuple[int, list[str]]  # the number of its first line, and its cells


def read_table(path: Path, lines: list[str], columns: Columns) -> Source:
    """Read a table, finding its separator and its header, which may stand below a title or be absent."""
    top = [(number, lines[number - 1]) for number, _ in islice(numbered(lines), _TITLE_LINES)]
    for number, line in top:
        for delimiter in _DELIMITERS:
            if columns.has_audio_and_text(_cells(line, delimiter)):
                return _with_header(path, lines, number, delimiter, columns)
    return _read_list(path, lines, top, columns)


def _read_list(path: Path, lines: list[str], top: list[tuple[int, str]], columns: Columns) -> Source:
    """Read a table that has no header. `top` holds its first lines that are not blank, with their numbers."""
    # Commas and semicolons also occur in text, so the rarer separators go first.
    lines_split_by = {each: len([line for _, line in top if len(_cells(line, each)) > 1]) for each in _DELIMITERS}
    delimiter = next((each for each in _DELIMITERS if lines_split_by[each] > max(lines_split_by.values()) / 2), ",")
    table = [(number, _cells(line, delimiter)) for number, line in top]
    first = _first_row(path, table, columns)
    starts_with_audio = any(has_audio_suffix(cells[0]) for _, cells in table)
    is_list = delimiter == "|" or path.name.startswith("metadata.") or starts_with_audio
    if first is None or not lines_split_by[delimiter] or not is_list:
        raise UserError(
            f"{path}: no header names an audio and a text column, such as 'path,text', and it is no Kaldi, lhotse or "
            "JSON manifest. Add a header, or name the columns in corpus.audio_column and corpus.text_column."
        )
    warnings = [
        f"{path}:{number} is taken for a title, not an utterance: {line[:60]}" for number, line in top if number < first
    ]
    return replace(_without_header(path, lines, first, delimiter, columns), warnings=warnings)


def _with_header(path: Path, lines: list[str], header_number: int, delimiter: str, columns: Columns) -> Source:
    names = _cells(lines[header_number - 1], delimiter)
    columns.check(f"{path}:{header_number}", names)
    # Tables that were joined with cat repeat their header.
    records = [(number, cells) for number, cells in _records(lines, header_number, delimiter) if cells != names]
    while delimiter == "," and not names[-1]:  # a spare column would catch the text after a comma
        names = names[:-1]
    return Source("a table", path, [path], _rows(path, names, records, columns))


def _usual_width(records: list[_Record]) -> int:
    """Return the most common number of cells in a record, or the smallest of several that are equally common."""
    return min(multimode(len(cells) for _, cells in records), default=0)


def _first_row(path: Path, table: list[_Record], columns: Columns) -> int | None:
    """Return the number of the first line that names audio, or has the shape of the lines that do."""
    locator = Locator(path.parent, None)
    width = _usual_width(table[len(table) // 2 :])
    most_have_suffixes = len([cells for _, cells in table if has_audio_suffix(cells[0])]) > len(table) / 2
    for number, cells in table:
        if any(map(has_audio_suffix, cells[0].split())) or (cells[0] and locator.find(cells[0])):
            return number
        if len(cells) > 1 and columns.roles(cells).keys() & {"audio", "text"}:
            columns.check(f"{path}:{number}", cells)
        if not most_have_suffixes and len(cells) == width and any(cells[1:]):
            return number
    return None


def _rows(path: Path, names: list[str], records: list[_Record], columns: Columns) -> list[Row]:
    """Make a row of each record, refusing one that has more cells than there are columns."""
    roles = columns.roles(names)
    plain_names = list(map(plain_name, names))
    for name in map(plain_name, roles.values()):
        if name and plain_names.count(name) > 1:
            raise UserError(f"{path}: two columns are named '{name}'. Rename one.")
    width = max(len(names), _usual_width(records))
    after_text = names.index(roles["text"]) + 1
    rows = []
    for number, cells in records:
        # In a row that is too long, even by an empty cell, the next column may hold the rest of the text.
        must_be_empty = cells[after_text:] if len(cells) > width else cells[len(names) :]
        if any(must_be_empty):
            raise UserError(
                f"{path}:{number}: there are {len(cells)} cells for {len(names)} columns. Put quotes around a cell "
                "that holds the separator."
            )
        padded = cells + [""] * (len(names) - len(cells))
        rows.append(row_of(f"{path}:{number}", dict(zip(names, padded, strict=False)), columns))
    return rows


def _without_header(path: Path, lines: list[str], first: int, delimiter: str, columns: Columns) -> Source:
    """Read a list whose columns are named 1, 2 and so on. By default, the first is the audio, the second the text."""
    records = list(_records(lines, first - 1, delimiter))
    names = [str(index + 1) for index in range(max(2, _usual_width(records)))]
    kind = "a list of audio and text"
    with_third_cell = [cells for _, cells in records if any(cells[2:])]
    if not columns.text and len(names) > 2 and with_third_cell:
        # LJSpeech's third column is its second with the numbers written out.
        alike = [cells for cells in with_third_cell if _share_most_words(cells[1], cells[2])]
        has_more_columns = len(names) > 3 and any(any(cells[3:]) for _, cells in records)
        if has_more_columns or len(alike) < len(with_third_cell) / 2:
            raise UserError(
                f"{path}: there is no header to say which column is the transcript. Add one, such as "
                f"'{delimiter.join(['path', 'text', 'speaker'])}', or give its number, as in corpus.text_column=2."
            )
        records = [(number, _with_normalised_text_second(cells)) for number, cells in records]
        names = names[:3]
        kind += ", with the normalised text in column 3"
    columns = replace(columns, audio=columns.audio or "1", text=columns.text or "2")
    columns.check(f"{path}:{first}", names)
    return Source(kind, path, [path], _rows(path, names, records, columns))


def _with_normalised_text_second(cells: list[str]) -> list[str]:
    audio, text, normalised = [*cells, "", ""][:3]
    return [audio, normalised or text, "", *cells[3:]]


def _share_most_words(one: str, other: str) -> bool:
    words = [set(re.findall(r"\w+", text.lower())) for text in (one, other)]
    return len(words[0] & words[1]) >= len(words[0] | words[1]) / 2


def _cells(line: str, delimiter: str) -> list[str]:
    """Split one line into cells.

    Common Voice (tabs) and LJSpeech (bars) quote nothing, so there only a whole, well-formed cell counts as quoted.
    """
    if delimiter in ",;":
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        except csv.Error:
            pass
    return [_unquoted(cell.strip()) for cell in line.split(delimiter)]


def _unquoted(cell: str) -> str:
    match = _QUOTED.fullmatch(cell) if cell.startswith('"') else None
    return match[1].replace('""', '"').strip() if match else cell


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[_Record]:
    """Yield the records after the first `start` lines, except those that hold only separators."""
    index = start
    while index < len(lines):
        cells, count = _record(lines, index, delimiter)
        if any(cell.strip(" \t,;|") for cell in cells):
            yield index + 1, cells
        index += count


def _record(lines: list[str], index: int, delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the record that begins at `lines[index]`, and the number of lines that it takes.

    A quote that is not closed properly is kept as text, so that it cannot swallow the rows after it.
    """
    split = [_unquoted(cell.strip()) for cell in lines[index].split(delimiter)]
    if not any(cell.startswith('"') for cell in split):
        return split, 1
    following = (lines[each] + "\n" for each in range(index, len(lines)))
    reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = [cell.strip() for cell in next(reader)]
    except csv.Error:
        return split, 1
    # Whole rows between two stray quotes look like one cell of several lines.
    taken = [line.split(delimiter) for line in lines[index + 1 : index + reader.line_num]]
    if any(_are_both_rows(split, each) for each in taken):
        return split, 1
    return cells, reader.line_num


def _are_both_rows(first: list[str], second: list[str]) -> bool:
    """Tell whether the cells of two lines look like two rows of a table, rather than one row and its continuation."""
    names_audio = [any(has_audio_suffix(cell.strip(' "')) for cell in cells) for cells in (first, second)]
    return all(names_audio) or (not any(names_audio) and min(len(first), len(second)) > 1)
