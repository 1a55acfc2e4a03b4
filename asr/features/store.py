"""Cached features of one set: all frames in one float32 file, in the order of the manifest."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def write_features(folder: Path, features: Iterable[Tensor]) -> None:
    offsets = [0]
    with (folder / "frames.f32").open("wb") as file:
        for matrix in features:
            file.write(matrix.numpy().astype("<f4").tobytes())
            offsets.append(offsets[-1] + len(matrix))
    np.save(folder / "offsets.npy", np.array(offsets, dtype=np.int64))


class FeatureStore:
    """Holds no open file, so that loader workers can share it."""

    def __init__(self, folder: Path, bins: int) -> None:
        self._path, self._bins = folder / "frames.f32", bins
        self._offsets = np.load(folder / "offsets.npy")

    def __getitem__(self, index: int) -> Tensor:
        start, stop = (int(offset) for offset in self._offsets[index : index + 2])
        values = np.fromfile(self._path, "<f4", (stop - start) * self._bins, offset=4 * start * self._bins)
        return torch.from_numpy(values).view(stop - start, self._bins)
