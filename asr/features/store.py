"""The cached features of one set: all frames in one float32 file, in the order of the manifest.

Each utterance has a checksum, which is verified whenever it is read. So a large set need never be read whole.
Clips of noise are stored in the same way, in half precision.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import google_crc32c
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.data.arrays import map_array, write_array
from asr.files import atomic
from asr.integrity import DamagedFile
from asr.progress import bar

FRAMES = "frames.f32"
HALF_FRAMES = "frames.f16"
_OFFSETS = "offsets.npy"
_CHECKSUMS = "checksums.npy"  # an entry of version 1 lacks it

MayBeZero = Callable[[int], bool]


def _file_and_dtype(folder: Path, half: bool) -> tuple[Path, np.dtype]:
    return (folder / HALF_FRAMES, np.dtype("<f2")) if half else (folder / FRAMES, np.dtype("<f4"))


def write_features(folder: Path, features: Iterable[Tensor], half: bool = False) -> None:
    """Store each utterance's features (frames, bins) in `folder`, for `FeatureStore` to read."""
    path, dtype = _file_and_dtype(folder, half)
    offsets = [0]
    checksums = []
    with atomic(path) as scratch, scratch.open("wb") as file:
        for matrix in features:
            content = matrix.numpy().astype(dtype).tobytes()
            file.write(content)
            offsets.append(offsets[-1] + len(matrix))
            checksums.append(google_crc32c.value(content))
    write_array(folder / _OFFSETS, np.array(offsets, np.int64))
    write_array(folder / _CHECKSUMS, np.array(checksums, np.uint32))


def add_checksums(folder: Path, bins: int, may_be_zero: MayBeZero | None = None) -> None:
    """Give checksums to features that were stored without. Raises `DamagedFile` if any look damaged."""
    store = FeatureStore(folder, bins, may_be_zero)
    indices = bar("checking cached features", len(store), "utt", iterable=range(len(store)), delay=2)
    checksums = [google_crc32c.value(store[index].numpy().tobytes()) for index in indices]
    write_array(folder / _CHECKSUMS, np.array(checksums, np.uint32))


class FeatureStore:
    """Reads an utterance's features by its place in the set. It holds no open file, so loader workers can share it.

    Reading raises `DamagedFile` if the features are not as they were written.

    Args:
        folder: The folder that `write_features` has filled.
        bins: The number of values in each frame.
        may_be_zero: Tells whether it is right that the utterance at an index has only zeros for features. It is asked
            only where there are no checksums.
        half: Whether the values were written in half precision.
    """

    def __init__(self, folder: Path, bins: int, may_be_zero: MayBeZero | None = None, half: bool = False) -> None:
        self._may_be_zero = may_be_zero
        self._path, self._dtype = _file_and_dtype(folder, half)
        self._bins = bins
        self.offsets = map_array(folder / _OFFSETS).copy()
        self._checksums = map_array(folder / _CHECKSUMS).copy() if (folder / _CHECKSUMS).exists() else None
        frame_counts = np.diff(self.offsets)
        if (frame_counts < 0).any() or self._offset_in_bytes(self.offsets[-1]) < self._path.stat().st_size:
            raise DamagedFile(folder / _OFFSETS, f"is damaged: it does not fit {self._path.name}")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Tensor:
        start, stop = self.offsets[index : index + 2].tolist()
        count = (stop - start) * self._bins
        try:
            values = np.fromfile(self._path, self._dtype, count, offset=self._offset_in_bytes(start))
        except FileNotFoundError:
            raise DamagedFile(self._path, "is missing") from None
        if len(values) < count:
            raise DamagedFile(self._path, "is cut short")
        frames = values.reshape(stop - start, self._bins)
        if not self._is_whole(index, frames):
            raise DamagedFile(self._path, "is damaged")
        return torch.from_numpy(frames)

    def _offset_in_bytes(self, frame: int) -> int:
        return frame * self._bins * self._dtype.itemsize

    def _is_whole(self, index: int, frames: NDArray) -> bool:
        if self._checksums is None:
            if not frames.any() and self._may_be_zero and self._may_be_zero(index):
                return True
            # Without a checksum, only the usual signs of damage can be seen: a frame of zeros, or one of rubbish.
            return bool(frames.any(axis=1).all() and np.isfinite(frames).all())
        return bool(google_crc32c.value(frames.tobytes()) == self._checksums[index])
