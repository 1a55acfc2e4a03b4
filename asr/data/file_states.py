"""The stamps and the checksums of many files, in a fraction of the memory that a dictionary of them takes."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from asr.integrity import FileState, Stamp

_STATE = np.dtype([("stamp", "<i8", len(Stamp._fields)), ("digest", "S64")])


def state_at(states: NDArray, index: int) -> FileState:
    """Return one state of an array that `FileStates.array_for` has made."""
    stamp, digest = states.item(index)
    return FileState(Stamp(*stamp.tolist()), digest.decode())


class FileStates(Mapping[str, FileState]):
    """Maps the path of each of `files` to its state, once that has been set."""

    def __init__(self, files: Iterable[str]) -> None:
        self._indices: dict[str, int] = {}
        for file in files:
            self._indices.setdefault(file, len(self._indices))
        self._states = np.zeros(len(self._indices), _STATE)

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __contains__(self, file: object) -> bool:
        return file in self._indices

    def __getitem__(self, file: str) -> FileState:
        return state_at(self._states, self._indices[file])

    def __setitem__(self, file: str, state: FileState) -> None:
        self._states[self._indices[file]] = tuple(state)

    def digest(self, file: str) -> str:
        """Return the SHA-256 of a file."""
        return str(self._states["digest"].item(self._indices[file]).decode())

    def stamps(self) -> Mapping[str, Stamp]:
        """Return a view of the stamps alone."""
        return _Stamps(self)

    def array_for(self, files: Iterable[str]) -> NDArray:
        """Return the states of these files, in their order, as an array that processes can share."""
        return self._states[np.fromiter(map(self._indices.__getitem__, files), np.int64)]


class _Stamps(Mapping[str, Stamp]):
    def __init__(self, states: FileStates) -> None:
        self._states = states

    def __len__(self) -> int:
        return len(self._states)

    def __iter__(self) -> Iterator[str]:
        return iter(self._states)

    def __getitem__(self, file: str) -> Stamp:
        return self._states[file].stamp
