"""Splits a memo about very many files into parts, so that only one of them is in memory at a time."""

import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

_MOST_IN_ONE_FILE = 50_000
_LARGE_BYTES = 2**22
_PARTS = 32
_Item = TypeVar("_Item")


def memo_parts(memo: Path, items: Collection[_Item], name_of: Callable[[_Item], str]) -> dict[Path, Collection[_Item]]:
    """Return the files of a memo, each with the items that it is about. An item's part follows from its name."""
    if len(items) <= _MOST_IN_ONE_FILE or _is_large(memo):
        return {memo: items}
    parts: list[list[_Item]] = [[] for _ in range(_PARTS)]
    for item in items:
        parts[zlib.crc32(name_of(item).encode(errors="surrogatepass")) % _PARTS].append(item)
    return {memo.with_stem(f"{memo.stem}-{number}"): part for number, part in enumerate(parts)}


def _is_large(memo: Path) -> bool:
    """Tell whether the first release has stored a large memo in one file, whose work would otherwise be lost."""
    return memo.is_file() and memo.stat().st_size > _LARGE_BYTES
