"""Symbol tables such as tokens.txt and words.txt, which have a symbol and its number on each line."""

from collections.abc import Iterable
from pathlib import Path

from asr.files import write_text
from asr.integrity import DamagedFile


def write_symbols(path: Path, symbols: Iterable[str]) -> None:
    """Write the symbols, numbered from 0."""
    write_text(path, "".join(f"{symbol} {index}\n" for index, symbol in enumerate(symbols)))


def read_symbols(path: Path) -> list[str]:
    """Read a table that `write_symbols` wrote. Raises `DamagedFile` unless its lines are numbered in order."""
    try:
        *lines, rest = path.read_text(encoding="utf-8").split("\n")
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None
    except UnicodeDecodeError:
        raise DamagedFile(path, "is damaged: it is not UTF-8 text") from None
    if rest:
        raise DamagedFile(path, "is damaged: its last line is not whole")
    if not lines:
        raise DamagedFile(path, "is empty")
    symbols = []
    for index, line in enumerate(lines):
        symbol, _, number = line.rpartition(" ")
        if number != str(index):
            raise DamagedFile(path, f"is damaged: line {index + 1} is not a symbol and the number {index}")
        symbols.append(symbol)
    return symbols
