"""Compares the channels of a recording over time. A call may have each speaker on a channel, which is called a side."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

_FRAME_SECONDS = 0.02
_NO_ENERGY = 1e-12
_SOUND_FRAMES = 10  # fewer are a click. A channel's peak is the level that this many frames reach.
_DELAY_FRAMES = 7  # within this many frames, two microphones hear the same sound
_FLOOR_QUANTILE = 0.1

# All of these are in decibels.
_OVER_FLOOR = 10.0  # speech rises at least this far above a channel's noise
_SPEECH_RANGE = 20.0  # and its vowels lie within this of the channel's peak
_FAINTEST_SIDE = 30.0  # below the peak of the main channel
_OWN_SOUND = 15.0  # by which a channel must exceed the others, each measured from its own peak, to be a side
_CROSSTALK = 10.0  # a side is at least this much fainter on another side than on its own
_CROSSTALK_SPREAD = 6.0  # by which it may be louder there than it usually is
_CROSSTALK_QUANTILE = 0.25  # the higher ratios of two sides are from moments in which both speak


def _decibels(energy: NDArray) -> NDArray:
    return 10 * np.log10(energy + _NO_ENERGY)


class ChannelLevels:
    """The energy of each channel of a recording, for every 20 ms.

    Args:
        blocks: The whole recording, in blocks of floats of shape (samples, channels).
        sample_rate: The samples in a second.
        channels: The number of channels.
    """

    def __init__(self, blocks: Iterable[NDArray], sample_rate: int, channels: int) -> None:
        size = max(2, round(_FRAME_SECONDS * sample_rate))
        self._frames_per_second = sample_rate / size
        energies = []
        rest = np.zeros((channels, 0), np.float32)
        for block in blocks:
            rest = np.concatenate([rest, np.ascontiguousarray(block.T)], 1)
            whole = rest.shape[1] // size * size
            energies.append(rest[:, :whole].reshape(channels, -1, size).var(2))
            rest = rest[:, whole:]
        energies.append(rest.var(1, keepdims=True) if rest.size else np.zeros((channels, 1), np.float32))
        self._energy = np.nan_to_num(np.concatenate(energies, 1).T)
        self._level = _decibels(self._energy)
        self._peak = np.sort(self._level, 0)[-min(_SOUND_FRAMES, len(self._level))]

    def energy(self, start: float, end: float) -> NDArray:
        """Return the mean energy of each channel between two times, in seconds."""
        first = min(round(start * self._frames_per_second), len(self._energy) - 1)
        stop = max(round(end * self._frames_per_second), first + 1)
        return self._energy[first:stop].mean(0, dtype=np.float64)

    def sides(self, main_channel: int) -> list[int]:
        """Return, in order, the main channel and each other one that has sound which the rest lack."""
        has_sound = self._energy.any(1)
        if not has_sound.any():
            return [main_channel]
        floor = np.quantile(self._level[has_sound], _FLOOR_QUANTILE, axis=0)
        relative = self._level - self._peak
        is_speech = (self._level > floor + _OVER_FLOOR) & (relative > -_SPEECH_RANGE)
        sides = [main_channel]
        for channel in np.flatnonzero(self._peak >= self._peak[main_channel] - _FAINTEST_SIDE).tolist():
            heard_elsewhere = maximum_filter1d(relative[:, sides].max(1), _DELAY_FRAMES)
            is_own = is_speech[:, channel] & (relative[:, channel] >= heard_elsewhere + _OWN_SOUND)
            if is_own.sum() >= _SOUND_FRAMES:
                sides.append(channel)
        return sorted(sides)

    def is_crosstalk(self, channel: int, source: int, start: float, end: float) -> bool:
        """Tell whether a channel holds no more, between two times, than what leaks into it from the side `source`."""
        relative = _decibels(self.energy(start, end)) - self._peak
        limit = min(self._leaks[source][channel] + _CROSSTALK_SPREAD, -_CROSSTALK)
        return bool(relative[channel] - relative[source] <= limit)

    @cached_property
    def _leaks(self) -> list[NDArray]:
        """For each channel: how loud every channel usually is while that one speaks, measured from that one."""
        relative = self._level - self._peak
        leaks = []
        for own in relative.T:
            speaks = own > -_SPEECH_RANGE / 2
            leaks.append(np.quantile(relative[speaks] - own[speaks, None], _CROSSTALK_QUANTILE, axis=0))
        return leaks
