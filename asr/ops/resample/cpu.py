"""numba kernel. The sum formulas for sine and cosine leave one division for each tap."""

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
    cos, sin = sign * np.cos(np.pi * taps / LOBES), sign * np.sin(np.pi * taps / LOBES)
    for b in range(len(audio)):
        length, new_length, stride = plan[b]
        row = np.zeros(length + 2 * LOBES + 1)
        row[LOBES - 1 : LOBES - 1 + length] = audio[b, :length]
        out[b, new_length:] = 0
        for n in range(new_length):
            whole, part = (n * stride) >> POINT, ((n * stride) % 2**POINT + 0.5) / 2**POINT
            near, total = row[whole : whole + 2 * LOBES], 0.0
            part_cos, part_sin = math.cos(math.pi * part / LOBES), math.sin(math.pi * part / LOBES)
            for k in range(2 * LOBES):
                total += near[k] * (sign[k] + part_cos * cos[k] + part_sin * sin[k]) / (part - taps[k])
            out[b, n] = total * math.sin(math.pi * part)


def resample(audio: Tensor, plan: Tensor, out: Tensor) -> None:
    _resample(audio.numpy(), plan.numpy(), out.numpy())
