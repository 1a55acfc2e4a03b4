"""Telling sound from pause by loudness, in frames of 10 ms."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

from asr.features.fbank import FRAME_SHIFT, PREEMPHASIS

SILENT_DB = -100.0  # of full scale: less than the rounding of 16-bit audio
_AROUND = 301  # frames in which a frame's floor and peak are sought
_RANGE_DB = 55.0  # below the peak, all is pause
_RISE_DB = 4.0  # sound lies at least this far above the floor
FAINT, STRONG = 0.25, 0.35  # and by such a share of the way to the peak
_SCRAP = 7  # fewer frames of a sound that lies mostly outside a word are its neighbour's


def frame_samples(rate: int) -> int:
    return int(rate * FRAME_SHIFT)


def levels(samples: NDArray, rate: int) -> NDArray:
    """The power of each whole frame in dB, after the pre-emphasis that keeps hum from hiding speech."""
    size = frame_samples(rate)
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    return 10 * np.log10((frames[:, 1:] - PREEMPHASIS * frames[:, :-1]).var(1, dtype=np.float64) + 1e-12)


def loudness(level: NDArray, share: float = FAINT) -> NDArray:
    """By how many dB each frame is above a pause. The threshold follows the noise and the voice nearby."""
    smooth = 10 * np.log10(uniform_filter1d(10 ** (level / 10), 3).clip(1e-12))
    peak = maximum_filter1d(smooth, _AROUND)
    floor = np.maximum(minimum_filter1d(smooth, _AROUND), peak - _RANGE_DB)
    return smooth - np.maximum(floor + np.maximum(_RISE_DB, share * (peak - floor)), SILENT_DB)


def without_pauses(loud: NDArray, start: int, stop: int) -> tuple[int, int]:
    """The frames of a word, less the pauses at its ends and any scrap of a neighbour's sound beyond them."""
    sounds = runs(loud > 0)
    inside = sounds.clip(start, stop)
    own, whole = np.diff(inside)[:, 0], np.diff(sounds)[:, 0]
    kept = inside[own >= np.minimum(whole / 2, _SCRAP)]
    return (int(kept[0, 0]), int(kept[-1, 1])) if len(kept) else (start, stop)


def runs(mask: NDArray) -> NDArray:
    """(N, 2): the start and the stop of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
