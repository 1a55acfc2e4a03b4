"""A whole recording, from a file or an array, as blocks of samples to transcribe."""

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

from asr.audio.faults import AudioFault, NoSamples
from asr.audio.probe import loudest_if_first_is_quiet, probe_file
from asr.audio.sndfile import BLOCK_SAMPLES, SequentialFile, explain, read_blocks
from asr.errors import UserError
from asr.progress import warn

_SAMPLE_RATES = range(1000, 768_001)


class BadAudio(UserError):
    """One recording cannot be transcribed, which need not stop the others."""


@dataclass(frozen=True)
class Recording:
    """Audio that can be read from its start any number of times."""

    name: str  # for messages
    sample_rate: int
    channels: int
    main_channel: int  # the channel to use if the user names none
    samples: int  # in each channel
    read: Callable[[], Iterator[NDArray]]  # yields float32 blocks of shape (samples, channels)

    def __post_init__(self) -> None:
        if self.sample_rate not in _SAMPLE_RATES:
            raise BadAudio(
                f"{self.name}: the sample rate {self.sample_rate} is not "
                f"from {_SAMPLE_RATES[0]} to {_SAMPLE_RATES[-1]} Hz"
            )

    def channel(self, number: int | None) -> Iterator[NDArray]:
        """Yield the samples of one channel in blocks. None stands for the main channel."""
        if number is None:
            number = self.main_channel
        if number not in range(self.channels):
            raise BadAudio(f"{self.name}: has no channel {number}, only {self.channels} that count from 0")
        for block in self.read():
            samples = block[:, number]
            if not np.isfinite(samples).all():
                raise BadAudio(f"{self.name}: holds samples that are not finite")
            yield samples


@contextmanager
def open_file(path: Path) -> Iterator[Recording]:
    """Open an audio file, with the same checks and the same choice of a channel as for training data."""
    if not path.exists():
        raise BadAudio(f"{path}: there is no such file")
    if path.is_dir():
        raise BadAudio(f"{path}: is a folder. Name the files in it")
    if not path.is_file():
        raise BadAudio(f"{path}: is a pipe or a device, which cannot be read twice. Save the audio to a file")
    with tempfile.TemporaryDirectory() as scratch:
        yield _recording_of_file(path, Path(scratch, "decoded"))


def _recording_of_file(path: Path, copy: Path) -> Recording:
    try:
        probe = probe_file(str(path), copy)
    except NoSamples:  # useless for training, but here it is a whole file in which nothing is said
        return of_array(np.zeros(0), _SAMPLE_RATES[0])
    except AudioFault as fault:
        raise BadAudio(f"{path}: {fault}") from None
    if probe.stated_samples is not None:
        stated, real = probe.stated_samples / probe.sample_rate, probe.samples / probe.sample_rate
        warn(f"{path}: its header states {stated:.3f} s, and it holds {real:.3f} s, all of which is read")
    read = partial(_file_blocks, path, probe.path)
    return Recording(str(path), probe.sample_rate, probe.channels, probe.main_channel, probe.samples, read)


def _file_blocks(name: Path, path: str) -> Iterator[NDArray]:
    try:
        with SequentialFile(path) as file:
            yield from read_blocks(file, "float32")
    except soundfile.LibsndfileError as error:
        raise BadAudio(f"{name}: damaged: {explain(error)}") from None


def of_array(samples: Any, sample_rate: int) -> Recording:
    """Wrap an array or a tensor of samples. Of two dimensions, the shorter one is taken for the channels."""
    if isinstance(samples, torch.Tensor):
        if samples.is_floating_point():
            samples = samples.float()
        samples = samples.detach().cpu()
    array = np.asarray(samples)
    is_float = array.dtype.kind == "f"
    if array.ndim not in (1, 2) or not (is_float or array.dtype in (np.int16, np.int32)):
        raise BadAudio(
            f"audio of shape {array.shape} and type {array.dtype} is not allowed: "
            "give one or two dimensions of floats in [-1, 1], int16 or int32"
        )
    if array.ndim == 1 or not array.size:
        array = array.reshape(-1, 1)
    elif len(array) < array.shape[1]:  # torchaudio puts the channels first
        array = array.T
    scale = np.float32(1 if is_float else -1 / np.iinfo(array.dtype).min)

    def read() -> Iterator[NDArray]:
        for start in range(0, len(array), BLOCK_SAMPLES):
            yield array[start : start + BLOCK_SAMPLES].astype(np.float32) * scale

    channels = array.shape[1]
    energy = sum((block.var(0) * len(block) for block in read()), np.zeros(channels))
    return Recording("the audio", sample_rate, channels, loudest_if_first_is_quiet(energy), len(array), read)
