"""A set's utterances in memory-mapped files, which open at once and which all data loader workers share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asr.data.arrays import map_array, write_array
from asr.data.utterance import Utterance
from asr.integrity import DamagedFile

# The strings of all utterances lie end to end in texts.npy. A row's "bounds" are where its own begin and end.
_TEXTS = ("id", "text", "speaker", "audio")
_ROW = np.dtype([("bounds", "<i8", len(_TEXTS) + 1), ("start", "<f8"), ("duration", "<f8"), ("channel", "<i8")])
_ROWS_AT_A_TIME = 4096
_TEXTS_AT_A_TIME = 2**18
_CODEC = "utf-8", "surrogatepass"  # a file's name need not be valid UTF-8


def write_table(folder: Path, utterances: Iterable[Utterance]) -> None:
    """Store utterances in a new folder, which `UtteranceTable` opens."""
    rows = bytearray()
    texts = bytearray()
    remaining = iter(utterances)
    while part := list(islice(remaining, _ROWS_AT_A_TIME)):
        strings = [getattr(utterance, name).encode(*_CODEC) for utterance in part for name in _TEXTS]
        ends = np.cumsum([len(texts), *map(len, strings)])
        new_rows = np.zeros(len(part), _ROW)
        first_text_of_row = len(_TEXTS) * np.arange(len(part))
        new_rows["bounds"] = ends[first_text_of_row[:, None] + np.arange(len(_TEXTS) + 1)]
        for name in "start", "duration", "channel":
            new_rows[name] = [getattr(utterance, name) for utterance in part]
        rows += new_rows.tobytes()
        texts += b"".join(strings)
    write_array(folder / "rows.npy", np.frombuffer(rows, _ROW))
    write_array(folder / "texts.npy", np.frombuffer(texts, np.uint8))


def check_table(folder: Path) -> None:
    """Raise `DamagedFile` if a table shows signs of damage. This serves for one that has no checksums."""
    rows = map_array(folder / "rows.npy")
    texts = map_array(folder / "texts.npy")
    bounds = rows["bounds"]
    if (bounds[1:, 0] != bounds[:-1, -1]).any() or bounds[-1, -1] != len(texts):
        raise DamagedFile(folder / "rows.npy", "is damaged")
    if not texts.all():
        raise DamagedFile(folder / "texts.npy", "is damaged")


class UtteranceTable(Sequence[Utterance]):
    """The utterances that `write_table` stored in `folder`, or only those whose rows are in `indices`."""

    def __init__(self, folder: Path, indices: NDArray | None = None) -> None:
        self._folder = folder
        self._rows = map_array(folder / "rows.npy")
        self._texts = map_array(folder / "texts.npy").data
        self._indices = np.arange(len(self._rows)) if indices is None else indices

    def __reduce__(self) -> tuple[Any, ...]:
        return UtteranceTable, (self._folder, self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Utterance: ...

    @overload
    def __getitem__(self, index: slice) -> "UtteranceTable": ...

    def __getitem__(self, index: int | slice) -> "Utterance | UtteranceTable":
        if isinstance(index, slice):
            return UtteranceTable(self._folder, self._indices[index])
        bounds, *numbers = self._rows.item(self._indices[index])
        return self._utterance(bounds.tolist(), *numbers)

    def __iter__(self) -> Iterator[Utterance]:
        for first in range(0, len(self), _ROWS_AT_A_TIME):
            rows = self._rows[self._indices[first : first + _ROWS_AT_A_TIME]]
            yield from map(self._utterance, *(rows[name].tolist() for name in rows.dtype.names or ()))

    def column(self, name: str) -> Iterator[str]:
        """Yield the "id", "text", "speaker" or "audio" of each utterance, which is quicker than the utterances."""
        place = _TEXTS.index(name)
        for first in range(0, len(self), _ROWS_AT_A_TIME):
            bounds = self._rows["bounds"][self._indices[first : first + _ROWS_AT_A_TIME], place : place + 2]
            yield from [str(self._texts[start:stop], *_CODEC) for start, stop in bounds.tolist()]

    def sum_over_words(self, value: Callable[[str], int]) -> NDArray:
        """Return the sum of `value` over the words of each transcript. Arrow splits them several times as fast."""
        import pyarrow  # imported late, since only training needs it
        from pyarrow import compute

        bounds = self._rows["bounds"]
        ends = np.append(bounds[:, :-1].ravel(), bounds[-1:, -1])
        buffers = [None, pyarrow.py_buffer(ends), pyarrow.py_buffer(self._texts)]
        strings = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(ends) - 1, buffers)
        sums = [np.zeros(0, np.int64)]
        for first in range(0, len(self), _TEXTS_AT_A_TIME):
            places = len(_TEXTS) * self._indices[first : first + _TEXTS_AT_A_TIME] + _TEXTS.index("text")
            split = compute.split_pattern(strings.take(places), " ")
            pieces = split.flatten().dictionary_encode()
            # A piece may still hold other white space.
            values = [sum(map(value, str(piece, *_CODEC).split())) for piece in pieces.dictionary.to_pylist()]
            sums.append(np.add.reduceat(np.array(values)[pieces.indices.to_numpy()], split.offsets.to_numpy()[:-1]))
        return np.concatenate(sums)

    def select(self, indices: ArrayLike) -> "UtteranceTable":
        """Return a table of the utterances at these positions, without copying them."""
        return UtteranceTable(self._folder, self._indices[np.asarray(indices, np.int64)])

    @property
    def durations(self) -> NDArray:
        """The duration of each utterance, in seconds."""
        return self._rows["duration"][self._indices]

    def _utterance(self, bounds: list[int], start: float, duration: float, channel: int) -> Utterance:
        name, text, speaker, audio = (str(self._texts[bounds[i] : bounds[i + 1]], *_CODEC) for i in range(len(_TEXTS)))
        return Utterance(name, text, speaker, audio, start, duration, channel)


def durations_of(utterances: Sequence[Utterance]) -> NDArray:
    """Return the duration of each utterance in seconds, without building the utterances of a table."""
    if isinstance(utterances, UtteranceTable):
        return utterances.durations
    return np.array([utterance.duration for utterance in utterances], np.float64)
