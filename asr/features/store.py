"""The cached features of one set: all frames in one float32 file, in the order of the manifest."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_DTYPE = np.dtype("<f4")


def write_features(folder: Path, features: Iterable[Tensor]) -> None:
    """Store each utterance's features (frames, bins) in `folder`, for `FeatureStore` to read."""
    offsets = [0]
    with (folder / "frames.f32").open("wb") as file:
        for matrix in features:
            file.write(matrix.numpy().astype(_DTYPE).tobytes())
            offsets.append(offsets[-1] + len(matrix))
    np.save(folder / "offsets.npy", np.array(offsets, dtype=np.int64))


class FeatureStore:
    """Reads an utterance's features by its place in the set. It holds no open file, so loader workers can share it.

    Args:
        folder: The folder that `write_features` has filled.
        bins: The number of values in each frame.
    """

    def __init__(self, folder: Path, bins: int) -> None:
        self._path = folder / "frames.f32"
        self._bins = bins
        self._offsets = np.load(folder / "offsets.npy")

    def __getitem__(self, index: int) -> Tensor:
        start, stop = self._offsets[index : index + 2].tolist()
        frames = stop - start
        values = np.fromfile(self._path, _DTYPE, frames * self._bins, offset=start * self._bins * _DTYPE.itemsize)
        return torch.from_numpy(values).view(frames, self._bins)
