"""Telling whether a file is still as it was: its checksum, its stamp, and the error for one that is damaged."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from asr.errors import UserError, some

_SAMPLED_BLOCKS = 256
_BLOCK_BYTES = 2**18
_HEAD_BYTES = 64  # every file that asr writes has a byte other than zero among these


class DamagedFile(UserError):
    """A file that asr wrote is missing, or is not as it was written.

    Args:
        path: The file.
        fault: What is wrong with it, as in "is missing".
        cure: What the user can do about it.
    """

    def __init__(
        self, path: Path, fault: str, cure: str = "Restore it, or repeat the `asr run` command, which makes it again."
    ) -> None:
        super().__init__(path, fault, cure)
        self.path = path
        self.finding = f"{path} {fault}"
        self._cure = cure

    def __str__(self) -> str:
        return f"{self.finding}. {self._cure}"


class Stamp(NamedTuple):
    """Values that change whenever a file is written to. A program can set the second back, but not the third."""

    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path | str) -> "Stamp":
        status = os.stat(path)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class FileState(NamedTuple):
    """A file's SHA-256, and the stamp that it had just before that was computed."""

    stamp: Stamp
    digest: str


def file_digest(path: Path | str, algorithm: str) -> str:
    """Return the hexadecimal checksum of a file's content."""
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def file_sha256(path: Path | str) -> str:
    return file_digest(path, "sha256")


def sampled_sha256(path: Path | str) -> str:
    """Return the SHA-256 of evenly spaced blocks of a file. They are the whole of a file of up to 64 MiB."""
    size = os.path.getsize(path)
    spacing = max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for start in range(0, size, spacing):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def starts_with_zeros(path: Path | str) -> bool:
    """Return whether a file looks zeroed, as a crash can leave it. This serves for files that have no checksum."""
    with open(path, "rb") as file:
        return set(file.read(_HEAD_BYTES)) == {0}


def stamps_of(paths: Iterable[Path]) -> dict[str, Stamp]:
    """Return the present stamp of each file, for `check_untouched`."""
    return {str(path): Stamp.of(path) for path in paths}


def check_untouched(stamps: Mapping[str, Stamp]) -> None:
    """Raise `UserError` if any file has been written to since its stamp was taken, even if it was then restored."""
    touched = [file for file, stamp in stamps.items() if not os.path.exists(file) or Stamp.of(file) != stamp]
    if touched:
        raise UserError(f"{some(touched)} changed while this run was reading it. Run the same command again.")
