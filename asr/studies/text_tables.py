"""Tables of plain text, written for a terminal or as Markdown. Whatever a cell holds stays text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Not every Markdown renderer accepts a backslash before these characters.
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"} | {sign: f"&#{ord(sign)};" for sign in "=~$@`"}
# Brackets alone make no link, and an underscore inside a word no emphasis; leaving those keeps the source readable.
_MARKUP = re.compile(r"[\\`*|~$<>&]|\](?=[(:\[])|(?<![^\W_])_|_(?![^\W_])|^[=#@]|^[+-](?![\d.]+($| \[))")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # these come first and are aligned left; the others hold numbers
    last_is_text: bool = False

    def is_text(self, column: int) -> bool:
        return column < self.text_columns or (self.last_is_text and column == len(self.header) - 1)


def printable(text: str) -> str:
    """Replace control characters, which a terminal would obey, by their escape sequences."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    """Escape a text so that a Markdown renderer shows it as it is."""
    return _MARKUP.sub(lambda match: _ENTITIES.get(match[0], f"\\{match[0]}"), printable(text))


def _display_width(text: str) -> int:
    """Count the terminal columns of a text: two for a wide East Asian character, and none for a combining mark."""
    spacing = [character for character in text if not unicodedata.combining(character)]
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in spacing)


def as_text(table: Table) -> str:
    """Lay a table out in aligned columns, for a terminal."""
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(_display_width, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - _display_width(cell))
        return cell + gap if table.is_text(column) else gap + cell

    return "\n".join("  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in rows)


def as_markdown(table: Table) -> str:
    rows = [[escape_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    rows.insert(1, ["---" if table.is_text(column) else "--:" for column in range(len(table.header))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
