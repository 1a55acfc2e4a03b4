"""Splitting the lines of a table into cells, and making rows of those."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import multimode

from asr.corpora.sources.columns import Columns, plain_name, row_of
from asr.corpora.sources.rows import Row, has_audio_suffix
from asr.errors import UserError

DELIMITERS = "\t|;,"
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

Record = tuple[int, list[str]]  # the number of its first line, and its cells


def rows_of(path: Path, names: list[str], records: Iterable[Record], columns: Columns) -> Iterator[Row]:
    """Yield a row of each record, refusing one that has more cells than there are columns. It takes two passes."""
    roles = columns.roles(names)
    plain_names = list(map(plain_name, names))
    for name in map(plain_name, roles.values()):
        if name and plain_names.count(name) > 1:
            raise UserError(f"{path}: two columns are named '{name}'. Rename one.")
    width = max(len(names), usual_width(records))
    after_text = names.index(roles["text"]) + 1
    for number, cells in records:
        # In a row that is too long, even by an empty cell, the next column may hold the rest of the text.
        must_be_empty = cells[after_text:] if len(cells) > width else cells[len(names) :]
        if any(must_be_empty):
            raise UserError(
                f"{path}:{number}: there are {len(cells)} cells for {len(names)} columns. Put quotes around a cell "
                "that holds the separator."
            )
        padded = cells + [""] * (len(names) - len(cells))
        yield row_of(f"{path}:{number}", dict(zip(names, padded, strict=False)), columns)


def usual_width(records: Iterable[Record]) -> int:
    """Return the most common number of cells in a record, or the smallest of several that are equally common."""
    return min(multimode(len(cells) for _, cells in records), default=0)


def split_line(line: str, delimiter: str) -> list[str]:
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


def has_content(cells: list[str]) -> bool:
    """Tell whether a line's cells hold anything but separators."""
    return any(cell.strip(" \t,;|") for cell in cells)


def split_records(lines: list[str], start: int, delimiter: str) -> Iterator[Record]:
    """Yield the records after the first `start` lines, except those that hold only separators."""
    index = start
    while index < len(lines):
        cells, count = _record(lines, index, delimiter)
        if has_content(cells):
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
