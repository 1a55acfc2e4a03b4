"""The done.json of a cache entry, which marks the entry as complete and tells whether its files are still whole."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from asr.errors import UserError
from asr.files import check_format, read_json, write_json
from asr.integrity import DamagedFile, Stamp

FORMAT = 2  # version 1 has only the inputs, the result and the sizes
_NAME = "done.json"

# Returns the checksum of each file, given its stamp. Both are by the file's path in the folder.
Checksums = Callable[[dict[str, Stamp]], dict[str, str]]


@dataclass(frozen=True)
class Record:
    """What a stage has stored in a folder of the cache.

    Attributes:
        inputs: What the entry was made from.
        result: What the stage returned.
        sizes: The size of each file, by its path in the folder.
        checksums: The checksum of each file. A record of version 1 has none.
        format: The version of the record.
    """

    inputs: dict[str, Any]
    result: dict[str, Any]
    sizes: dict[str, int]
    checksums: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    @classmethod
    def of(cls, folder: Path, inputs: dict[str, Any], result: dict[str, Any], checksums_of: Checksums) -> "Record":
        """Describe the files that `folder` holds now."""
        files = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
        stamps = {file.removeprefix(f"{folder}{os.sep}"): Stamp.of(file) for file in files}
        stamps.pop(_NAME, None)
        sizes = {name: stamp.size for name, stamp in stamps.items()}
        return cls(inputs, result, sizes, checksums_of(stamps))

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        """Read the record in `folder`, if there is one. Raises `DamagedFile` if it is not as it was written."""
        path = folder / _NAME
        try:
            stored = read_json(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except UserError:
            raise DamagedFile(path, "is damaged") from None
        if not isinstance(stored, dict) or not isinstance(stored.get("format"), int) or stored["format"] < 1:
            raise DamagedFile(path, "is damaged")
        check_format(path, stored["format"], FORMAT)
        if stored["format"] == 1:
            is_whole = stored.keys() == {"format", "inputs", "sizes", "result"}
        else:
            is_whole = stored.pop("own_checksum", None) == _own_checksum(stored)
        if not is_whole:
            raise DamagedFile(path, "is damaged")
        return cls(**stored)

    def write(self, folder: Path) -> None:
        stored = json.loads(json.dumps(vars(self)))  # as it will be read back
        write_json(folder / _NAME, stored | {"own_checksum": _own_checksum(stored)})

    @staticmethod
    def remove(folder: Path) -> None:
        """Mark the entry in `folder` as incomplete."""
        (folder / _NAME).unlink(missing_ok=True)

    def verify(self, folder: Path, checksums_of: Checksums) -> None:
        """Raise `DamagedFile` if a file is missing, or does not fit its size or its checksum."""
        stamps = {name: self._stamp_of_whole_file(folder, name) for name in self.sizes}
        if not self.checksums:
            return
        for name, checksum in checksums_of(stamps).items():
            if checksum != self.checksums[name]:
                raise DamagedFile(folder / name, "is damaged: it does not fit its checksum")

    def _stamp_of_whole_file(self, folder: Path, name: str) -> Stamp:
        try:
            stamp = Stamp.of(f"{folder}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedFile(folder / name, "is missing") from None
        if stamp.size != self.sizes[name]:
            raise DamagedFile(folder / name, f"is damaged: it has {stamp.size} bytes in place of {self.sizes[name]}")
        return stamp


def _own_checksum(stored: dict[str, Any]) -> str:
    return sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
