"""The norm block as numba kernels, which read the input twice in each direction and keep nothing else of its size.

Sums are kept for each utterance and then added in float64, so the result does not depend on the number of threads.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops._threads import even_slices, run_in_threads
from asr.ops.norm_block.settings import NormSettings

_ELEMENTS_A_THREAD = 2**18  # less work than this does not pay for waking a thread
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


@numba.njit(cache=True, inline="always")
def _at_least(value: float, floor: float) -> float:
    """Apply the ReLU if `floor` is 0, and nothing if it is -inf. Unlike `max`, this lets a NaN through."""
    return floor if value < floor else value


@_kernel
def _sum_powers(x: NDArray, real: NDArray, sums: NDArray, floor: float) -> None:
    """Add each utterance's values to sums[b, 0] and their squares to sums[b, 1], in float64."""
    for b in range(len(x)):
        total = sums[b, 0]
        squares = sums[b, 1]
        for t in range(x.shape[1]):
            if real[b, t]:
                row = x[b, t]
                for c in range(len(row)):
                    value = np.float64(_at_least(row[c], floor))
                    total[c] += value
                    squares[c] += value * value


@_kernel
def _normalise(
    x: NDArray, real: NDArray, scale: NDArray, bypass: NDArray, out: NDArray,
    floor: float, mean: NDArray, bypass_scale: float,
) -> None:  # fmt: skip
    for b in range(len(x)):
        own_scale = scale[b]
        for t in range(x.shape[1]):
            row = x[b, t]
            result = out[b, t]
            if real[b, t]:
                for c in range(len(row)):
                    result[c] = (_at_least(row[c], floor) - mean[c]) * own_scale[c]
            else:
                result[:] = 0
            if bypass.size:
                passed = bypass[b, t]
                for c in range(len(row)):
                    result[c] += bypass_scale * passed[c]


@_kernel
def _sum_gradients(x: NDArray, real: NDArray, grad: NDArray, sums: NDArray, floor: float, mean: NDArray) -> None:
    """Add each utterance's gradients to sums[b, 0], and their products with the centred input to sums[b, 1]."""
    for b in range(len(x)):
        total = sums[b, 0]
        products = sums[b, 1]
        for t in range(x.shape[1]):
            if real[b, t]:
                row = x[b, t]
                grad_row = grad[b, t]
                for c in range(len(row)):
                    total[c] += grad_row[c]
                    products[c] += grad_row[c] * (_at_least(row[c], floor) - mean[c])


@_kernel
def _input_gradient(
    x: NDArray, real: NDArray, grad: NDArray, scale: NDArray, out: NDArray,
    floor: float, mean: NDArray, offset: NDArray, slope: NDArray,
) -> None:  # fmt: skip
    zero = out.dtype.type(0)
    for b in range(len(x)):
        own_scale = scale[b]
        for t in range(x.shape[1]):
            result = out[b, t]
            if real[b, t]:
                row = x[b, t]
                grad_row = grad[b, t]
                for c in range(len(row)):
                    value = grad_row[c] * own_scale[c] - offset[c] - (row[c] - mean[c]) * slope[c]
                    result[c] = zero if row[c] <= floor else value
            else:
                result[:] = 0


def _over_utterances(kernel: Callable[..., None], by_utterance: list[NDArray], *shared: Any) -> None:
    batch, frames, width = by_utterance[0].shape
    parts = even_slices(batch, -(-_ELEMENTS_A_THREAD // max(1, frames * width)))
    run_in_threads(lambda part: kernel(*(array[part] for array in by_utterance), *shared), parts)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor, gain: Tensor | None, bypass: Tensor | None,
        running_mean: Tensor, running_var: Tensor, settings: NormSettings,
    ) -> Tensor:  # fmt: skip
        values = x.detach().numpy()
        batch, _, width = values.shape
        dtype = values.dtype.type
        real = np.ascontiguousarray(mask.numpy()[..., 0] != 0)
        floor = dtype(0 if settings.relu else -np.inf)
        sums = np.zeros((batch, 2, width))
        _over_utterances(_sum_powers, [values, real, sums], floor)

        with np.errstate(all="ignore"):
            mean, mean_square = sums.sum(0) / real.sum()
            variance = np.maximum(mean_square - mean**2, 0).astype(dtype)
            mean = mean.astype(dtype)
            inverse_deviation = 1 / np.sqrt(variance + dtype(settings.eps))
            for running, value in (running_mean.numpy(), mean), (running_var.numpy(), variance):
                running += np.where(np.isfinite(variance), dtype(settings.momentum) * (value - running), 0)
        gains = np.ones((batch, width), dtype) if gain is None else gain.numpy()[:, 0]
        scale = gains * inverse_deviation

        out = torch.empty_like(x)
        passed = np.empty((batch, 0, 0), dtype) if bypass is None else bypass.detach().numpy()
        arrays = [values, real, scale, passed, out.numpy()]
        _over_utterances(_normalise, arrays, floor, mean, dtype(settings.bypass_scale))
        ctx.save_for_backward(x)
        ctx.statistics = real, floor, mean, inverse_deviation, scale
        ctx.bypass_scale = settings.bypass_scale
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        real, floor, mean, inverse_deviation, scale = ctx.statistics
        arrays = [x.detach().numpy(), real, grad.contiguous().numpy()]
        sums = np.zeros((len(x), 2, x.shape[2]), mean.dtype)
        _over_utterances(_sum_gradients, [*arrays, sums], floor, mean)

        with np.errstate(all="ignore"):
            offset, product = (sums * scale[:, None]).sum(0, dtype=np.float64) / real.sum()
            slope = product * inverse_deviation**2
            coefficients = offset.astype(mean.dtype), slope.astype(mean.dtype)
        grad_x = torch.empty_like(x)
        _over_utterances(_input_gradient, [*arrays, scale, grad_x.numpy()], floor, mean, *coefficients)
        grad_bypass = ctx.bypass_scale * grad if ctx.needs_input_grad[3] else None
        return grad_x, None, None, grad_bypass, None, None, None


def run(
    x: Tensor, mask: Tensor, gain: Tensor | None, bypass: Tensor | None,
    running_mean: Tensor, running_var: Tensor, settings: NormSettings,
) -> Tensor:  # fmt: skip
    dtype = running_mean.dtype
    if dtype.itemsize < 4:
        raise ValueError("batch norm keeps its statistics in float32 or float64: use autocast, not a 16-bit model")
    bypass = None if bypass is None else bypass.to(dtype).contiguous()
    return _Block.apply(x.to(dtype).contiguous(), mask, gain, bypass, running_mean, running_var, settings)
