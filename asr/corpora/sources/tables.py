"""CSV and TSV files under a header, and lists without one, such as LJSpeech's metadata.csv."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import multimode

from asr.corpora.sources.columns import Columns, plain, row_of
from asr.corpora.sources.locate import Locator
from asr.corpora.sources.rows import Row, Source, has_audio_suffix, numbered
from asr.errors import UserError

_DELIMITERS = "\t|;,"
_TITLE_LINES = 30  # that may stand above the header
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

_Record = tuple[int, list[str]]  # the number of its first line, and its cells


def read_table(path: Path, lines: list[str], columns: Columns) -> Source:
    top = [(number, lines[number - 1]) for number, _ in islice(numbered(lines), _TITLE_LINES)]
    for number, line in top:
        for delimiter in _DELIMITERS:
            if columns.suffice(names := _cells(line, delimiter)):
                columns.check(f"{path}:{number}", names)
                records = [each for each in _records(lines, number, delimiter) if each[1] != names]
                while delimiter == "," and not names[-1]:  # a spare column would catch the text after a comma
                    names = names[:-1]
                return Source("a table", path, [path], _rows(path, names, records, columns))
    # Commas and semicolons also occur in text, so the rarer separators go first.
    splits = {each: sum(len(_cells(line, each)) > 1 for _, line in top) for each in _DELIMITERS}
    delimiter = next((each for each in _DELIMITERS if 2 * splits[each] > max(splits.values())), ",")
    table = [(number, _cells(line, delimiter)) for number, line in top]
    first = _first_row(path, table, columns)
    is_list = delimiter == "|" or path.name.startswith("metadata.") or any(has_audio_suffix(c[0]) for _, c in table)
    if first is None or not splits[delimiter] or not is_list:
        raise UserError(
            f"{path}: no header names an audio and a text column, such as 'path,text', and it is no Kaldi, lhotse or "
            "JSON manifest. Add a header, or name the columns in corpus.audio_column and corpus.text_column."
        )
    titles = [f"{path}:{n} is taken for a title, not an utterance: {line[:60]}" for n, line in top if n < first]
    return replace(_without_header(path, lines, first, delimiter, columns), warnings=titles)


def _usual_width(records: list[_Record]) -> int:
    return min(multimode(len(cells) for _, cells in records), default=0)


def _first_row(path: Path, table: list[_Record], columns: Columns) -> int | None:
    """The number of the first line that names audio, or has the shape of the lines that do."""
    locator, width = Locator(path.parent, None), _usual_width(table[len(table) // 2 :])
    with_suffixes = 2 * sum(has_audio_suffix(cells[0]) for _, cells in table) > len(table)
    for number, cells in table:
        if any(map(has_audio_suffix, cells[0].split())) or (cells[0] and locator.find(cells[0])):
            return number
        if len(cells) > 1 and columns.among(cells).keys() & {"audio", "text"}:
            columns.check(f"{path}:{number}", cells)
        if not with_suffixes and len(cells) == width and any(cells[1:]):
            return number
    return None


def _rows(path: Path, names: list[str], records: list[_Record], columns: Columns) -> list[Row]:
    roles = columns.among(names)
    if twice := next((name for name in map(plain, roles.values()) if list(map(plain, names)).count(name) > 1), None):
        raise UserError(f"{path}: two columns are named '{twice}'. Rename one.")
    rows, width, after_text = [], max(len(names), _usual_width(records)), names.index(roles["text"]) + 1
    for number, cells in records:
        # In a row that is too long, even by an empty cell, the next column may hold the rest of the text.
        if any(cells[len(names) if len(cells) <= width else after_text :]):
            raise UserError(
                f"{path}:{number}: there are {len(cells)} cells for {len(names)} columns. Put quotes around a cell "
                "that holds the separator."
            )
        padded = cells + [""] * (len(names) - len(cells))
        rows.append(row_of(f"{path}:{number}", dict(zip(names, padded, strict=False)), columns))
    return rows


def _without_header(path: Path, lines: list[str], first: int, delimiter: str, columns: Columns) -> Source:
    """Its columns are named 1, 2 and so on. LJSpeech's third is its second with the numbers written out."""
    records = list(_records(lines, first - 1, delimiter))
    names, kind = [str(index + 1) for index in range(max(2, _usual_width(records)))], "a list of audio and text"
    if not columns.text and len(names) > 2 and (full := [cells for _, cells in records if any(cells[2:])]):
        if 2 * sum(_are_alike(*cells[1:3]) for cells in full) < len(full):
            raise UserError(
                f"{path}: there is no header to say which column is the transcript. Add one, such as "
                f"'{delimiter.join(['path', 'text', 'speaker'])}', or give its number, as in corpus.text_column=2."
            )
        records = [(n, [cells[0], "".join(cells[2:3]) or "".join(cells[1:2]), "", *cells[3:]]) for n, cells in records]
        names, kind = names[:3], f"{kind}, with the normalised text in column 3"
    columns = replace(columns, audio=columns.audio or "1", text=columns.text or "2")
    columns.check(f"{path}:{first}", names)
    return Source(kind, path, [path], _rows(path, names, records, columns))


def _are_alike(one: str, other: str) -> bool:
    words = [set(re.findall(r"\w+", text.lower())) for text in (one, other)]
    return 2 * len(words[0] & words[1]) >= len(words[0] | words[1])


def _cells(line: str, delimiter: str) -> list[str]:
    """Of one line. Common Voice and LJSpeech quote nothing, so there only a whole, well-formed cell is a quoted one."""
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
    index = start
    while index < len(lines):
        cells, count = _record(lines, index, delimiter)
        if any(cell.strip(" \t,;|") for cell in cells):
            yield index + 1, cells
        index += count


def _record(lines: list[str], index: int, delimiter: str) -> tuple[list[str], int]:
    """The cells, and the lines that they take. A quote that is not closed properly is text, and swallows no row."""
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
    names_audio = [any(has_audio_suffix(cell.strip(' "')) for cell in cells) for cells in (first, second)]
    return all(names_audio) or (not any(names_audio) and min(len(first), len(second)) > 1)
