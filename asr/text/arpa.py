"""Reads the n-grams of an ARPA file, and refuses a file that is too large before it is read."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from sys import intern

from asr.errors import UserError
from asr.files import all_lines, first_lines

NEVER = -99.0  # how ARPA files write log 0
MAX_NGRAMS = 10_000_000  # the default of lm.max_ngrams

Ngram = tuple[str, ...]
Order = dict[Ngram, tuple[float, float]]  # for each n-gram, log10 of its probability and of its back-off weight
_Lines = Iterator[tuple[int, str]]

_HEADER_BYTES = 2**22  # the counts must come this early in the file
_BYTES_PER_NGRAM = 250  # far more than the mean of a real file, in any script
_BLANKS = " \t\f\v"  # as in KenLM and Kaldi, any other kind of space may be a word or part of one
_FIELD = re.compile(f"[^{_BLANKS}]+")
_UNUSUAL_SPACE = re.compile(rf"[^\S{_BLANKS}]")
_COUNT = re.compile(r"ngram\s+(\d{1,30})\s*=\s*(\d{1,30})")


def check_size(path: Path, max_ngrams: int | None) -> int:
    """Return the number of n-grams that the file's header promises. Raises `UserError` if it is over the limit."""
    total = sum(_read_header(path, _numbered(first_lines(path, _HEADER_BYTES))).values())
    if max_ngrams is not None and total > max_ngrams:
        raise UserError(
            f"{path} has {total:,} n-grams, over the limit of {max_ngrams / 1e6:g} million "
            f"(lm.max_ngrams={max_ngrams}). Prune the model, or raise the limit if there is memory for it."
        )
    return total


def read_orders(path: Path, max_ngrams: int | None) -> list[Order]:
    """Return the n-grams of each order, unigrams first."""
    total = check_size(path, max_ngrams)
    cure = f"Its header promises only {total:,} n-grams, so restore the file or correct the counts."
    lines = _numbered(all_lines(path, _HEADER_BYTES + total * _BYTES_PER_NGRAM, cure))
    promised = _read_header(path, lines)
    orders = _read_sections(path, lines, promised)
    for n, order in enumerate(orders, 1):
        if len(order) != promised[n]:
            raise _wrong_count(path, n, promised[n], f"{len(order)} different ones")
    return orders


def _numbered(lines: list[str]) -> _Lines:
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _read_header(path: Path, lines: _Lines) -> dict[int, int]:
    """Read up to the heading of the 1-grams, and return the count that is promised for each order."""
    if not any(line.strip() == "\\data\\" for _, line in lines):
        raise UserError(
            f"{path} has no line \\data\\ in its first {_HEADER_BYTES // 2**20} MiB, so it is no ARPA file. "
            "Give the text form of the model, in UTF-8."
        )
    promised: dict[int, int] = {}
    for number, line in lines:
        if line.strip() == "\\1-grams:" and 1 in promised:
            return promised
        count = _COUNT.fullmatch(line.strip())
        if not count:
            raise UserError(f"{path}:{number}: expected a line such as 'ngram 1=100', or after those \\1-grams:")
        promised[int(count[1])] = int(count[2])
    raise _cut_short(path)


def _read_sections(path: Path, lines: _Lines, promised: dict[int, int]) -> list[Order]:
    """Read from the first 1-gram up to the end mark."""
    orders: list[Order] = [{}]
    for number, line in lines:
        n = len(orders)
        heading = line.strip()
        if heading == "\\end\\":
            if any(count for order, count in promised.items() if order > n):
                raise UserError(f"{path}:{number}: the {n + 1}-grams are missing. Restore the file.")
            return orders
        if heading == f"\\{n + 1}-grams:" and n + 1 in promised:
            orders.append({})
            continue
        try:
            _add_row(orders, line)
        except UserError as fault:
            raise UserError(f"{path}:{number}: {fault}{_about_unusual_space(line)}") from None
        if len(orders[-1]) > promised[n]:
            raise _wrong_count(path, n, promised[n], "more")
    raise _cut_short(path)


def _add_row(orders: list[Order], line: str) -> None:
    """Add the n-gram on a line to the last of the orders."""
    n = len(orders)
    fields = _FIELD.findall(line)
    try:
        score = float(fields[0])
        backoff = float(fields[n + 1]) if len(fields) == n + 2 else 0.0
    except ValueError:
        score = backoff = math.nan
    if len(fields) not in (n + 1, n + 2) or not (score <= 1e-4 and backoff < math.inf):
        raise UserError(f"expected a log-probability of at most 0, {n} word(s) and perhaps a back-off weight.")
    ngram = tuple(map(intern, fields[1 : n + 1]))
    unknown = [word for word in ngram if (word,) not in orders[0]]
    if n > 1 and unknown:
        raise UserError(f"'{unknown[0]}' has no 1-gram. Add one, or remove this line.")
    orders[-1][ngram] = max(score, NEVER), max(backoff, NEVER)


def _about_unusual_space(line: str) -> str:
    space = _UNUSUAL_SPACE.search(line)
    return f" The line holds U+{ord(space[0]):04X}, which looks like a space but separates nothing." if space else ""


def _wrong_count(path: Path, n: int, promised: int, found: str) -> UserError:
    return UserError(
        f"{path} promises {promised} {n}-grams and holds {found}. Restore the file, or correct its line 'ngram {n}='."
    )


def _cut_short(path: Path) -> UserError:
    return UserError(f"{path} ends without the line \\end\\, so it was cut short. Restore the file.")
