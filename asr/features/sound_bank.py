"""A folder's noise recordings or impulse responses, decoded once into clips that training reads a few at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.audio.digital_silence import Seams, cut_silence
from asr.audio.recordings import BadAudio, Recording
from asr.audio.resampling import resampled
from asr.features.store import FeatureStore, write_features

_CLIP_SECONDS = 10  # of noise; a clip is read and checked as a whole
_RESPONSE_SECONDS = 2  # a longer impulse response is cut off
_LONGEST_RESPONSE_FILE_SECONDS = 30
_ONSET_SHARE = 0.25  # the direct sound is the first to reach this share of the peak
_LEAD_SECONDS = 0.001  # is kept before the direct sound, whose rise has begun by then
_EARLY_SHARE = 0.5  # of its energy arrives within a second, even in a room that takes 20 s to fall by 60 dB
_FIRST_HALF_SHARE = 0.7  # of its energy is in its first half if it falls by 7.4 dB in all. A steady sound has 0.5

Clips = Callable[[Recording, int], Iterator[NDArray]]


def noise_clips(recording: Recording, sample_rate: int) -> Iterator[NDArray]:
    """Yield a recording of any length without its digital silence, in clips with a mean of 0 and a power of 1."""
    sound = cut_silence(recording.channel(None), recording.sample_rate, Seams())
    for clip in _in_lengths_of(_CLIP_SECONDS * sample_rate, resampled(sound, recording.sample_rate, sample_rate)):
        if np.ptp(clip):
            yield (clip - clip.mean()) / clip.std(dtype=np.float64).item()


def _in_lengths_of(length: int, blocks: Iterable[NDArray]) -> Iterator[NDArray]:
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) >= length:
            yield held[:length]
            held = held[length:]
    if len(held):
        yield held


def impulse_response(recording: Recording, sample_rate: int) -> Iterator[NDArray]:
    """Yield a recording as one clip that starts with its direct sound, and so delays no speech, with a peak of 1."""
    if recording.samples > _LONGEST_RESPONSE_FILE_SECONDS * recording.sample_rate:
        raise BadAudio(f"{recording.name}: is no impulse response, as it lasts over {_LONGEST_RESPONSE_FILE_SECONDS} s")
    blocks = list(resampled(recording.channel(None), recording.sample_rate, sample_rate))
    if not any(block.any() for block in blocks):
        return
    response = np.concatenate(blocks)
    response /= np.abs(response).max()
    onset = int(np.argmax(np.abs(response) >= _ONSET_SHARE))
    response = response[max(0, onset - round(_LEAD_SECONDS * sample_rate)) :]
    if not _dies_away(response, sample_rate):
        raise BadAudio(f"{recording.name}: is no impulse response, as it does not die away")
    yield response[: _RESPONSE_SECONDS * sample_rate]


def _dies_away(response: NDArray, sample_rate: int) -> bool:
    energy = np.square(response)
    first_second = energy[:sample_rate].sum() / energy.sum()
    first_half = energy[: len(energy) // 2 + 1].sum() / energy.sum()
    return bool(first_second >= _EARLY_SHARE and first_half >= _FIRST_HALF_SHARE)


def write_bank(folder: Path, clips: Iterable[NDArray]) -> None:
    """Store clips in `folder`, for `SoundBank` to read. Half precision keeps them to within about -70 dB."""
    write_features(folder, (torch.from_numpy(clip).half() for clip in clips), half=True)


class SoundBank:
    """Reads stored clips as float16, and holds only their index in memory. Reading may raise `DamagedFile`.

    Args:
        folder: The folder that `write_bank` has filled.
    """

    def __init__(self, folder: Path) -> None:
        self._store = FeatureStore(folder, bins=1, half=True)
        self.samples = int(self._store.offsets[-1])

    def __len__(self) -> int:
        return len(self._store)

    def clip(self, index: int) -> Tensor:
        return self._store[index][:, 0]

    def stretch(self, start: int, length: int) -> Tensor:
        """Return `length` samples from `start` on, as if all clips were joined into one endless loop."""
        offsets = self._store.offsets
        if length > self.samples:
            return self.stretch(start, self.samples).repeat(length // self.samples + 1)[:length]
        index = int(np.searchsorted(offsets, start, "right")) - 1
        parts = [self.clip(index)[start - int(offsets[index]) :]]
        missing = length - len(parts[0])
        while missing > 0:
            index = (index + 1) % len(self)
            parts.append(self.clip(index))
            missing -= len(parts[-1])
        return torch.cat(parts)[:length]
