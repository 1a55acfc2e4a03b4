"""Trimming the silence at an utterance's edges."""

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_WINDOW = 2048  # samples


@numba.njit(cache=True, nogil=True)
def _loud_span(samples: NDArray, threshold: float) -> tuple[int, int]:
    """Return the span of the windows that have at least `threshold` times the power of the loudest."""
    window = min(_WINDOW, len(samples))
    # The sum of squares of each window, by its first sample. For 16-bit audio it is exact.
    power = np.empty(len(samples) - window + 1)
    total = 0.0
    for n in range(window):
        total += np.float64(samples[n]) ** 2
    power[0] = total
    peak = total
    for n in range(1, len(power)):
        total += np.float64(samples[n + window - 1]) ** 2 - np.float64(samples[n - 1]) ** 2
        power[n] = total
        peak = max(peak, total)
    first = 0
    last = len(power) - 1
    while power[first] < threshold * peak:
        first += 1
    while power[last] < threshold * peak:
        last -= 1
    return first, last + window


def trim_silence(audio: Tensor, decibels: float) -> Tensor:
    """Keep the audio from the first to the last window whose power is within `decibels` of the loudest one's."""
    first, stop = _loud_span(audio.numpy(), 10 ** (-decibels / 10))
    return audio[first:stop]
