"""ScaledAdam's step in numba. The blocks, the tables and the measuring of the gradient are those of `cpu`.

`factors` has a row for each tensor, with the columns that are named below.
"""

import numpy as np
from numpy.typing import NDArray

from asr.ops.update import tables as t
from asr.ops.update.cpu import _RUN, BLOCK, _block, _clipped, _exact, _kernel, _squares, f32

assert t.LAYOUT == 1
GAIN, CORRECTION, SHRINK, LARGEST_WEIGHT = range(4)


@_kernel
def weigh(blocks: NDArray, sums: NDArray, tensors: NDArray, groups: NDArray, unscale: float, clip: float) -> None:
    """Store in `sums` each block's sum of squared weights, and that of its weights times their clipped gradients."""
    for b in range(len(blocks) - 1, -1, -1):  # backward, to start on the blocks that are still in the cache
        tensor = tensors[blocks[b, 0]]
        group = groups[tensor[t.GROUP]]
        weights = _block(tensor, t.WEIGHT, blocks[b, 1])
        gradient = _block(tensor, t.GRADIENT, blocks[b, 1])
        bound = f32(group[t.MAX_GRAD_VALUE])
        largest = f32(group[t.SATURATION])
        total = 0.0
        for first in range(0, weights.size, _RUN):
            run_weights = weights[first : first + _RUN]
            run_gradient = gradient[first : first + _RUN]
            part = f32(0)
            for i in range(run_weights.size):
                part += run_weights[i] * _clipped(run_gradient[i], f32(unscale), bound, f32(clip), largest)
            total += float(part)
        sums[b, 0] = _squares(weights)
        sums[b, 1] = total


@_exact
def _direction(weights: NDArray, mean: NDArray, largest_weight: float, out: NDArray) -> NDArray:
    """Return one block of the direction: the momentum, or as much of it as keeps the weights within their bound."""
    if largest_weight == np.inf:
        return mean
    for i in range(weights.size):
        out[i] = min(max(mean[i], weights[i] - f32(largest_weight)), weights[i] + f32(largest_weight))
    return out[: weights.size]


@_exact
def advance(
    blocks: NDArray, sums: NDArray, tensors: NDArray, factors: NDArray, groups: NDArray, unscale: float, clip: float
) -> None:
    """Update the moments, and store in column 0 of `sums` each block's sum of squares of the direction."""
    scratch = np.empty(BLOCK, f32)
    for b in range(len(blocks)):
        tensor = tensors[blocks[b, 0]]
        own = factors[blocks[b, 0]]
        start = blocks[b, 1]
        group = groups[tensor[t.GROUP]]
        weights = _block(tensor, t.WEIGHT, start)
        gradient = _block(tensor, t.GRADIENT, start)
        mean = _block(tensor, t.FIRST_MOMENT, start)
        mean_square = _block(tensor, t.SECOND_MOMENT, start)
        bound = f32(group[t.MAX_GRAD_VALUE])
        largest = f32(group[t.SATURATION])
        beta1 = f32(group[t.BETA1])
        beta2 = f32(group[t.BETA2])
        one_minus_beta2 = f32(1 - group[t.BETA2])
        eps = f32(group[t.EPS])
        correction = f32(own[CORRECTION])
        gain = f32((1 - group[t.BETA1]) * own[GAIN])
        shrink = f32((1 - group[t.BETA1]) * own[SHRINK])
        for i in range(weights.size):
            g = _clipped(gradient[i], f32(unscale), bound, f32(clip), largest)
            square = beta2 * mean_square[i] + one_minus_beta2 * g * g
            mean_square[i] = square
            mean[i] = beta1 * mean[i] + gain * (g / (correction * np.sqrt(square) + eps)) + shrink * weights[i]
        sums[b, 0] = _squares(_direction(weights, mean, own[LARGEST_WEIGHT], scratch))
        sums[b, 1] = 0


@_exact
def apply(blocks: NDArray, sums: NDArray, tensors: NDArray, factors: NDArray, step_sizes: NDArray) -> None:
    """Subtract from each block's weights its direction times its tensor's step size. `sums` is left as it is."""
    scratch = np.empty(BLOCK, f32)
    for b in range(len(blocks) - 1, -1, -1):
        tensor = tensors[blocks[b, 0]]
        weights = _block(tensor, t.WEIGHT, blocks[b, 1])
        mean = _block(tensor, t.FIRST_MOMENT, blocks[b, 1])
        direction = _direction(weights, mean, factors[blocks[b, 0], LARGEST_WEIGHT], scratch)
        step_size = f32(step_sizes[blocks[b, 0]])
        for i in range(weights.size):
            weights[i] -= step_size * direction[i]
