"""Resampling in Triton. With the sum formulas for sine and cosine, each tap of the windowed sinc costs one division."""

import math

import triton
import triton.language as tl
from torch import Tensor

from asr.ops.resample import LOBES, POINT

_BLOCK = 256
_PI = tl.constexpr(math.pi)


@triton.jit(do_not_specialize=["width", "new_width"])
def _resample(
    audio: tl.tensor, plan: tl.tensor, out: tl.tensor, width: int, new_width: int,
    LOBES: tl.constexpr, POINT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(1).to(tl.int64)
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    length = tl.load(plan + 3 * b)
    new_length = tl.load(plan + 3 * b + 1)
    stride = tl.load(plan + 3 * b + 2)
    position = n.to(tl.int64) * stride
    # Distances count from the nearest sample, so that the one small distance keeps its precision. It is never 0.
    whole = (position + (1 << (POINT - 1))) >> POINT
    part = ((position - (whole << POINT)).to(tl.float32) + 0.5) * (0.5**POINT)
    part_cos = tl.cos(part * (_PI / LOBES))
    part_sin = tl.sin(part * (_PI / LOBES))
    near = audio + b * width + whole
    before = whole.to(tl.int32)
    after = (length - whole).to(tl.int32)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(-LOBES, LOBES + 1):
        inside = (-k <= before) & (k < after)
        if k * k == LOBES * LOBES:
            inside &= part * k > 0
        window = 1 + part_cos * tl.cos(tl.full([], k * _PI / LOBES, tl.float32))
        window += part_sin * tl.sin(tl.full([], k * _PI / LOBES, tl.float32))
        total += tl.load(near + k, inside, 0) * window * (1 - 2 * (k & 1)) / (part - k)
    value = total * tl.sin(part * _PI) * (0.5 / _PI)
    tl.store(out + b * new_width + n, tl.where(n < new_length, value, 0), n < new_width)


def resample(audio: Tensor, plan: Tensor, out: Tensor) -> None:
    """Fill `out`. `plan` comes from `resampling_plan`."""
    grid = triton.cdiv(out.shape[1], _BLOCK), len(out)
    _resample[grid](audio, plan, out, audio.shape[1], out.shape[1], LOBES=LOBES, POINT=POINT, BLOCK=_BLOCK)
