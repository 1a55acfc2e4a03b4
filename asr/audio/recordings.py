"""A file or an array as blocks of samples."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray

from asr.audio.mp3 import Sequential
from asr.audio.probe import NO_SAMPLES, loudest_if_first_is_quiet, probe_file
from asr.errors import UserError

_BLOCK = 2**17  # samples
_RATES = range(1000, 768_001)


class BadAudio(UserError):
    """A fault of one recording, which need not stop the others."""


@dataclass(frozen=True)
class Recording:
    name: str  # for messages
    rate: int
    channels: int
    main_channel: int
    samples: int
    read: Callable[[], Iterator[NDArray]]  # float32 blocks (samples, channels)

    def __post_init__(self) -> None:
        if self.rate not in _RATES:
            raise BadAudio(f"{self.name}: the sample rate {self.rate} is not from {_RATES[0]} to {_RATES[-1]} Hz")

    def channel(self, number: int | None) -> Iterator[NDArray]:
        if number is not None and number not in range(self.channels):
            raise BadAudio(f"{self.name}: has no channel {number}, only {self.channels} that count from 0")
        for block in self.read():
            if not np.isfinite(samples := block[:, self.main_channel if number is None else number]).all():
                raise BadAudio(f"{self.name}: holds samples that are not finite")
            yield samples


@contextmanager
def open_file(path: Path) -> Iterator[Recording]:
    """With the checks, and the choice of a channel, that training data gets."""
    if not path.is_file():
        fault = "is a folder, so name the files in it" if path.is_dir() else "is not a file that can be read twice"
        raise BadAudio(f"{path}: {fault if path.exists() else 'there is no such file'}")
    with tempfile.TemporaryDirectory() as scratch:
        probe = probe_file(str(path), Path(scratch, "decoded"))
        if not isinstance(probe, str):
            read = partial(_file_blocks, path, probe.path)
            yield Recording(str(path), probe.rate, probe.channels, probe.voiced_channel, probe.samples, read)
        elif probe == NO_SAMPLES:  # nothing to train on, but a whole file in which nothing is said
            yield of_array(np.zeros(0), _RATES[0])
        else:
            raise BadAudio(f"{path}: {probe}")


def of_array(samples: Any, rate: int) -> Recording:
    if isinstance(samples, torch.Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).detach().cpu()
    array = np.asarray(samples)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)):
        raise BadAudio(
            f"audio of shape {array.shape} and type {array.dtype} is not allowed: "
            "give one or two dimensions of floats in [-1, 1], int16 or int32"
        )
    if array.ndim == 1 or not array.size:
        array = array.reshape(-1, 1)
    elif len(array) < array.shape[1]:  # torchaudio's layout
        array = array.T
    scale = np.float32(1 if array.dtype.kind == "f" else -1 / np.iinfo(array.dtype).min)

    def read() -> Iterator[NDArray]:
        return (array[start : start + _BLOCK].astype(np.float32) * scale for start in range(0, len(array), _BLOCK))

    energy = sum((block.var(0) * len(block) for block in read()), np.zeros(array.shape[1]))
    return Recording("the audio", rate, array.shape[1], loudest_if_first_is_quiet(energy), len(array), read)


def _file_blocks(name: Path, path: str) -> Iterator[NDArray]:
    try:
        with Sequential(path) as file:
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                yield block
    except soundfile.LibsndfileError as error:
        raise BadAudio(f"{name}: damaged: {error.error_string.rstrip('.')}") from None
