"""Tells sound from pause by loudness. Its frames last 10 ms, whatever the frame shift of a model's features is."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

from asr.audio.digital_silence import runs

LOUDNESS_FRAME_SECONDS = 0.010
SILENT_DB = -100.0  # relative to full scale, which is below the rounding noise of 16-bit audio
ZEROS_DB = -120.0  # the level of a frame of zeros

# Sound lies at least this share of the way from the noise floor to the peak, in decibels.
FAINT = 0.25
STRONG = 0.35

_PREEMPHASIS = 0.97
_NEIGHBOURHOOD = 301  # the frames around a frame in which its noise floor and its peak are sought
_RANGE_DB = 55.0  # anything further below the peak is a pause
_RISE_DB = 4.0  # sound lies at least this far above the noise floor
_SCRAP = 7  # fewer frames of a sound that lies mostly outside a word belong to the neighbouring word


def frame_samples(sample_rate: int) -> int:
    return int(sample_rate * LOUDNESS_FRAME_SECONDS)


def levels(samples: NDArray, sample_rate: int) -> NDArray:
    """Return the power of each whole frame in dB, after a pre-emphasis that keeps hum from hiding speech."""
    size = frame_samples(sample_rate)
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    return 10 * np.log10((frames[:, 1:] - _PREEMPHASIS * frames[:, :-1]).var(1, dtype=np.float64) + 1e-12)


def loudness(level: NDArray, share: float = FAINT) -> NDArray:
    """Return by how many dB each frame is above a pause. The threshold follows the noise and the voice nearby."""
    smooth = 10 * np.log10(uniform_filter1d(10 ** (level / 10), 3).clip(1e-12))
    peak = maximum_filter1d(smooth, _NEIGHBOURHOOD)
    floor = np.maximum(minimum_filter1d(smooth, _NEIGHBOURHOOD), peak - _RANGE_DB)
    return smooth - np.maximum(floor + np.maximum(_RISE_DB, share * (peak - floor)), SILENT_DB)


def without_pauses(loud: NDArray, start: int, stop: int) -> tuple[int, int]:
    """Narrow a word's frames: leave out the pauses at its ends, and any scrap of a neighbour's sound beyond them."""
    sounds = runs(loud > 0)
    inside = sounds.clip(start, stop)
    frames_inside = np.diff(inside)[:, 0]
    frames_in_all = np.diff(sounds)[:, 0]
    kept = inside[frames_inside >= np.minimum(frames_in_all / 2, _SCRAP)]
    return (int(kept[0, 0]), int(kept[-1, 1])) if len(kept) else (start, stop)
