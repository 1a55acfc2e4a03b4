"""Copies a part of one file into another, in bounded memory."""

from typing import IO

_BLOCK_BYTES = 2**20


def copy_bytes(source: IO[bytes], target: IO[bytes], count: int) -> None:
    """Copy the next `count` bytes of `source`, or as many as it has."""
    while block := source.read(min(_BLOCK_BYTES, count)):
        target.write(block)
        count -= len(block)
