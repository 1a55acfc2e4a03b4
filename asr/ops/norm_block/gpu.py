"""The norm block in Triton, in two launches for each direction.

The frames are divided among a few programs for each strip of channels. The first launch stores each program's partial
sums. In the second, every program adds them up for itself and then works on its frames, so results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops.norm_block.settings import NormSettings

ROWS = 32  # frames in a tile
COLUMNS = 64  # channels in a tile
MOST_PARTS = 64  # programs for each strip of channels


@triton.jit
def _activations(
    x: tl.tensor, mask: tl.tensor, row: tl.tensor, column: tl.tensor, rows: int, width: int, RELU: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load a tile in float32, after the ReLU and with 0 on padding, and whether each of its frames is real."""
    real = tl.load(mask + row, row < rows, 0).to(tl.int32) != 0
    value = tl.load(x + row * width + column, real & (column < width), 0).to(tl.float32)
    if RELU:
        value = tl.where(value < 0, 0.0, value)  # in this order a NaN passes through
    return value, real


@triton.jit
def _times_gain(
    value: tl.tensor, gain: tl.tensor, row: tl.tensor, column: tl.tensor, real: tl.tensor, frames: int, width: int
) -> tl.tensor:
    if gain is not None:
        value *= tl.load(gain + row // frames * width + column, real & (column < width), 0)
    return value


@triton.jit
def _partial_sums(parts: tl.tensor, which: int, column: tl.tensor, width: int, PARTS: tl.constexpr) -> tl.tensor:
    """Load all programs' sums of one kind from `parts` (kinds, PARTS, width)."""
    part = tl.arange(0, PARTS)[:, None]
    return tl.load(parts + (which * PARTS + part) * width + column, (part < tl.num_programs(0)) & (column < width), 0)


@triton.jit(do_not_specialize=["rows"])
def _measure_norm(
    x: tl.tensor, mask: tl.tensor, parts: tl.tensor, rows: int, width: int,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the count, the mean and the summed squared deviations of this program's frames (Chan et al., 1979)."""
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    count = tl.zeros((COLUMNS,), tl.float32)
    mean = tl.zeros((COLUMNS,), tl.float32)
    squares = tl.zeros((COLUMNS,), tl.float32)
    for top in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (top + tl.arange(0, ROWS))[:, None].to(tl.int64)
        value, real = _activations(x, mask, row, channel[None, :], rows, width, RELU)
        tile_count = tl.sum(real.to(tl.float32), 0)
        tile_mean = tl.sum(value, 0) / tl.maximum(tile_count, 1)
        deviation = tl.where(real, value - tile_mean[None, :], 0.0)
        shift = tile_mean - mean
        tile_fraction = tile_count / tl.maximum(count + tile_count, 1)
        squares += tl.sum(deviation * deviation, 0) + shift * shift * count * tile_fraction
        mean += shift * tile_fraction
        count += tile_count
    own = parts + tl.program_id(0) * width + channel
    tl.store(own, count, channel < width)
    tl.store(own + PARTS * width, mean, channel < width)
    tl.store(own + 2 * PARTS * width, squares, channel < width)


@triton.jit(do_not_specialize=["rows", "frames"])
def _apply_norm(
    x: tl.tensor, mask: tl.tensor, gain: tl.tensor, bypass: tl.tensor, parts: tl.tensor, out: tl.tensor,
    statistics: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor,
    rows: int, frames: int, width: int, bypass_scale: float, momentum: float, eps: float,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Normalise this program's frames. The first program also stores the count, the mean and 1 / deviation."""
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column = channel[None, :]
    counts = _partial_sums(parts, 0, column, width, PARTS)
    means = _partial_sums(parts, 1, column, width, PARTS)
    count = tl.sum(counts, 0)
    mean = tl.sum(counts * means, 0) / count
    shifts = means - mean[None, :]
    variance = tl.sum(_partial_sums(parts, 2, column, width, PARTS) + counts * shifts * shifts, 0) / count
    scale = 1 / tl.sqrt(variance + eps)

    if tl.program_id(0) == 0:
        tl.store(statistics + channel, count, channel < width)
        tl.store(statistics + width + channel, mean, channel < width)
        tl.store(statistics + 2 * width + channel, scale, channel < width)
        finite = (channel < width) & (variance < float("inf"))
        old_mean = tl.load(running_mean + channel, finite, 0)
        old_variance = tl.load(running_var + channel, finite, 0)
        tl.debug_barrier()  # several warps may hold copies of one channel: all read before any writes
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), finite)
        tl.store(running_var + channel, old_variance + momentum * (variance - old_variance), finite)

    for top in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (top + tl.arange(0, ROWS))[:, None].to(tl.int64)
        inside = (row < rows) & (column < width)
        value, real = _activations(x, mask, row, column, rows, width, RELU)
        normalised = _times_gain((value - mean[None, :]) * scale[None, :], gain, row, column, real, frames, width)
        result = tl.where(real, normalised, 0.0)
        if bypass is not None:
            result += bypass_scale * tl.load(bypass + row * width + column, inside, 0).to(tl.float32)
        tl.store(out + row * width + column, result, inside)


@triton.jit(do_not_specialize=["rows", "frames"])
def _measure_norm_gradient(
    x: tl.tensor, mask: tl.tensor, gain: tl.tensor, grad: tl.tensor, statistics: tl.tensor, parts: tl.tensor,
    rows: int, frames: int, width: int,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the sum of this program's gradients, and that of their products with the centred input."""
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column = channel[None, :]
    mean = tl.load(statistics + width + column, column < width, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (top + tl.arange(0, ROWS))[:, None].to(tl.int64)
        value, real = _activations(x, mask, row, column, rows, width, RELU)
        incoming = tl.load(grad + row * width + column, real & (column < width), 0)
        gradient = _times_gain(incoming, gain, row, column, real, frames, width)
        total += gradient
        products += gradient * (value - mean)
    own = parts + tl.program_id(0) * width + channel
    tl.store(own, tl.sum(total, 0), channel < width)
    tl.store(own + PARTS * width, tl.sum(products, 0), channel < width)


@triton.jit(do_not_specialize=["rows", "frames"])
def _apply_norm_gradient(
    x: tl.tensor, mask: tl.tensor, gain: tl.tensor, grad: tl.tensor, statistics: tl.tensor, parts: tl.tensor,
    grad_x: tl.tensor, grad_bypass: tl.tensor, rows: int, frames: int, width: int, bypass_scale: float,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the gradients of the input and of the bypass for this program's frames."""
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    count = tl.load(statistics + column, column < width, 1)
    mean = tl.load(statistics + width + column, column < width, 0)
    scale = tl.load(statistics + 2 * width + column, column < width, 0)
    offset = tl.sum(_partial_sums(parts, 0, column, width, PARTS), 0)[None, :] / count
    slope = tl.sum(_partial_sums(parts, 1, column, width, PARTS), 0)[None, :] / count * scale * scale
    for top in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (top + tl.arange(0, ROWS))[:, None].to(tl.int64)
        place = row * width + column
        inside = (row < rows) & (column < width)
        value, real = _activations(x, mask, row, column, rows, width, RELU)
        incoming = tl.load(grad + place, inside, 0)
        gradient = _times_gain(incoming, gain, row, column, real, frames, width)
        result = tl.where(real, scale * (gradient - offset - (value - mean) * slope), 0.0)
        if RELU:
            result = tl.where(value == 0, 0.0, result)
        tl.store(grad_x + place, result, inside)
        if grad_bypass is not None:
            tl.store(grad_bypass + place, bypass_scale * incoming, inside)


def _launch_plan(x: Tensor, settings: NormSettings) -> tuple[tuple[int, int], dict[str, Any]]:
    """Return the grid and the compile-time arguments, which are the same for all four kernels."""
    batch, frames, width = x.shape
    grid = max(1, min(MOST_PARTS, triton.cdiv(batch * frames, ROWS))), triton.cdiv(width, COLUMNS)
    return grid, dict(RELU=settings.relu, ROWS=ROWS, COLUMNS=COLUMNS, PARTS=MOST_PARTS)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor, gain: Tensor | None, bypass: Tensor | None,
        running_mean: Tensor, running_var: Tensor, settings: NormSettings,
    ) -> Tensor:  # fmt: skip
        batch, frames, width = x.shape
        grid, constants = _launch_plan(x, settings)
        parts = running_mean.new_empty(3, MOST_PARTS, width)
        statistics = running_mean.new_empty(3, width)
        out = running_mean.new_empty(x.shape)
        _measure_norm[grid](x, mask, parts, batch * frames, width, **constants)
        _apply_norm[grid](
            x, mask, gain, bypass, parts, out, statistics, running_mean, running_var,
            batch * frames, frames, width, settings.bypass_scale, settings.momentum, settings.eps, **constants,
        )  # fmt: skip
        ctx.save_for_backward(x, mask, gain, statistics)
        ctx.settings = settings
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, gain, statistics = ctx.saved_tensors
        batch, frames, width = x.shape
        grid, constants = _launch_plan(x, ctx.settings)
        grad = grad.contiguous()
        inputs = x, mask, gain, grad, statistics, statistics.new_empty(2, MOST_PARTS, width)
        sizes = batch * frames, frames, width
        grad_x = torch.empty_like(x)
        grad_bypass = torch.empty_like(grad) if ctx.needs_input_grad[3] else None
        _measure_norm_gradient[grid](*inputs, *sizes, **constants)
        _apply_norm_gradient[grid](*inputs, grad_x, grad_bypass, *sizes, ctx.settings.bypass_scale, **constants)
        return grad_x, None, None, grad_bypass, None, None, None


def run(
    x: Tensor, mask: Tensor, gain: Tensor | None, bypass: Tensor | None,
    running_mean: Tensor, running_var: Tensor, settings: NormSettings,
) -> Tensor:  # fmt: skip
    if running_mean.dtype != torch.float32:
        raise ValueError("the GPU's fused batch norm keeps its statistics in float32: use kernels.norm_block=torch")
    gain = None if gain is None else gain.contiguous()
    bypass = None if bypass is None else bypass.contiguous()
    return _Block.apply(x.contiguous(), mask.contiguous(), gain, bypass, running_mean, running_var, settings)
