"""Keeps the rows of a manifest for further passes, in a few megabytes of memory however many they are."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import islice, starmap
from operator import attrgetter
from pathlib import Path

from asr.corpora.sources.rows import Row
from asr.errors import explaining_full_disk

_ROWS_AT_A_TIME = 2000
_BYTES_IN_MEMORY = 2**23
_values_of = attrgetter(*(field.name for field in fields(Row)))


class StoredRows:
    """Rows in a temporary file. Each pass yields new objects, so a change to one is not kept.

    Attributes:
        made_from: The classes of the rows' `made_from`.
        has_commands: Whether the audio of any row is a shell command.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self.made_from: set[type] = set()
        self.has_commands = False
        self._count = 0
        self._offsets = []
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        remaining = iter(rows)
        while chunk := list(islice(remaining, _ROWS_AT_A_TIME)):
            self.made_from.update(type(row.made_from) for row in chunk)
            self.has_commands |= any(row.is_command for row in chunk)
            self._count += len(chunk)
            self._offsets.append(self._file.tell())
            with explaining_full_disk(Path(tempfile.gettempdir())):
                pickle.dump(list(map(_values_of, chunk)), self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "StoredRows":
        """Store rows, unless they are stored already."""
        return rows if isinstance(rows, StoredRows) else cls(rows)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield from starmap(Row, pickle.load(self._file))
