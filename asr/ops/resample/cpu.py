"""Resampling in numba.

The angle-sum formulas split the windowed sinc into factors of the tap and factors of the output's position. Each tap
then costs one division, and no sine or cosine.
"""

import math

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.resample import LOBES, POINT


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _resample(audio: NDArray, plan: NDArray, out: NDArray) -> None:
    taps = np.arange(1 - LOBES, LOBES + 1).astype(np.float64)
    sign = np.cos(np.pi * taps) / (2 * np.pi)
    tap_cos = sign * np.cos(np.pi * taps / LOBES)
    tap_sin = sign * np.sin(np.pi * taps / LOBES)
    for b in range(len(audio)):
        length, new_length, stride = plan[b]
        row = np.zeros(length + 2 * LOBES + 1)
        row[LOBES - 1 : LOBES - 1 + length] = audio[b, :length]
        out[b, new_length:] = 0
        for n in range(new_length):
            position = n * stride
            whole = position >> POINT
            fraction = (position % 2**POINT + 0.5) / 2**POINT  # the half keeps the divisor below from being 0
            fraction_cos = math.cos(math.pi * fraction / LOBES)
            fraction_sin = math.sin(math.pi * fraction / LOBES)
            near = row[whole : whole + 2 * LOBES]
            total = 0.0
            for k in range(2 * LOBES):
                window = sign[k] + fraction_cos * tap_cos[k] + fraction_sin * tap_sin[k]
                total += near[k] * window / (fraction - taps[k])
            out[b, n] = total * math.sin(math.pi * fraction)


def resample(audio: Tensor, plan: Tensor, out: Tensor) -> None:
    """Fill `out` with the audio resampled by a table from `resampling_plan`."""
    _resample(audio.numpy(), plan.numpy(), out.numpy())
