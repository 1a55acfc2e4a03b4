"""The optimizer's step in numba, for float32 tensors, which the kernels find by their addresses.

Each tensor is split into blocks, and each kernel takes a list of blocks, so that threads can share the work. An
argument `tensor` or `group` is one row of the tables that `asr.ops.update.tables` describes.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic
from numpy.typing import NDArray

from asr.ops.update import tables as t

assert t.LAYOUT == 1
BLOCK = 2**16
_RUN = 2048  # elements summed in float32 before the sum moves to float64

# Sums may be reordered, which vectorises them; NaN and infinity keep their meaning.
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# The same, but each product is rounded before it is added, as in torch.
_unfused = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc"})
# No reordering: g * unscale * clip must not become g * (unscale * clip), which can underflow.
_exact = numba.njit(cache=True, nogil=True, error_model="numpy")
f32 = np.float32


def _cast_to_pointer(typing_context: Any, address: Any) -> Any:
    """Give numba the signature and the code of a cast from an integer to a float32 pointer."""
    pointer = numba.types.CPointer(numba.float32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate


def _call_prefetch(typing_context: Any, address: Any) -> Any:
    """Give numba the signature and the code of a hint that an address will be read. It may be an invalid one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, integer = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, integer, integer, integer])
        prefetch = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_all_caches, as_data = integer(0), integer(3), integer(1)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), for_reading, into_all_caches, as_data])
        return context.get_dummy_value()

    return numba.void(address), generate


_pointer: Any = intrinsic(_cast_to_pointer)
_prefetch: Any = intrinsic(_call_prefetch)


@_exact
def _look_ahead(run: NDArray) -> None:
    """Ask for parts of the run after next. The processor's own prefetching stops at the end of every page."""
    ahead = np.int64(run.ctypes.data) + 2 * 4 * _RUN
    for offset in range(0, 4 * _RUN, 1024):
        _prefetch(ahead + offset)


@_exact
def _block(tensor: NDArray, column: int, start: int) -> NDArray:
    """Return a view of one block of the weights, the gradient or a moment, whichever `column` names."""
    return numba.carray(_pointer(tensor[column] + 4 * start), min(BLOCK, tensor[t.SIZE] - start))


@_exact
def _steps(tensor: NDArray) -> NDArray:
    """Return a view of the tensor's count of steps, as an array of one element."""
    return numba.carray(_pointer(tensor[t.STEP]), 1)


@_exact
def _clipped(gradient: f32, unscale: f32, bound: f32, clip: f32, largest: f32) -> f32:
    """Unscale, clamp and clip one element of the gradient, and keep it within what the moments can hold."""
    clamped = min(max(gradient * unscale, -bound), bound)
    return min(max(clamped * clip, -largest), largest)


@_exact
def _fits_float32(squares: float) -> bool:
    """Return whether a sum of squares in float32 can be trusted not to have overflowed or underflowed."""
    return 1e-25 < squares < np.inf


@_kernel
def _squares(values: NDArray) -> float:
    """Return the sum of the squares. It is computed in float32, and again in float64 if that was out of range."""
    total = 0.0
    for first in range(0, values.size, _RUN):
        run = values[first : first + _RUN]
        _look_ahead(run)
        part = f32(0)
        for i in range(run.size):
            part += run[i] * run[i]
        total += float(part)
    if _fits_float32(total):
        return total
    total = 0.0
    for i in range(values.size):
        total += np.float64(values[i]) * np.float64(values[i])
    return total


@_kernel
def measure(blocks: NDArray, sums: NDArray, tensors: NDArray, groups: NDArray, unscale: float) -> None:
    """Store in each block's row of `sums` its gradient's sum of squares and its number of clamped elements."""
    for b in range(len(blocks)):
        tensor = tensors[blocks[b, 0]]
        gradient = _block(tensor, t.GRADIENT, blocks[b, 1])
        bound = groups[tensor[t.GROUP], t.MAX_GRAD_VALUE]
        total = _squares(gradient) * unscale * unscale
        clamped = 0
        if bound < np.inf and np.isfinite(total):  # the clamp must not hide an infinity
            total = 0.0
            for i in range(gradient.size):
                size = abs(gradient[i] * unscale)
                total += min(size, bound) ** 2
                clamped += 1 if size > bound else 0
        sums[b, 0] = total
        sums[b, 1] = clamped


@_exact
def _advance_adam(tensor: NDArray, start: int, group: NDArray, unscale: f32, clip: f32) -> None:
    """Update one block of the running means of the gradient and of its square."""
    weights = _block(tensor, t.WEIGHT, start)
    gradient = _block(tensor, t.GRADIENT, start)
    mean = _block(tensor, t.FIRST_MOMENT, start)
    mean_square = _block(tensor, t.SECOND_MOMENT, start)
    bound = f32(group[t.MAX_GRAD_VALUE])
    decay = f32(group[t.GRADIENT_DECAY])
    largest = f32(group[t.SATURATION])
    beta1 = f32(group[t.BETA1])
    beta2 = f32(group[t.BETA2])
    one_minus_beta1 = f32(1 - group[t.BETA1])
    one_minus_beta2 = f32(1 - group[t.BETA2])
    for i in range(weights.size):
        g = _clipped(gradient[i], unscale, bound, clip, largest) + decay * weights[i]
        mean[i] = beta1 * mean[i] + one_minus_beta1 * g
        mean_square[i] = beta2 * mean_square[i] + one_minus_beta2 * g * g


@_exact
def _adam_direction(tensor: NDArray, start: int, group: NDArray, step: float, out: NDArray) -> None:
    """Store in `out` one block of Adam's direction, from moments that are already updated."""
    weights = _block(tensor, t.WEIGHT, start)
    mean = _block(tensor, t.FIRST_MOMENT, start)
    mean_square = _block(tensor, t.SECOND_MOMENT, start)
    mean_correction = 1 - group[t.BETA1] ** step if group[t.BIAS_CORRECTION] else 1.0
    root_correction = np.sqrt(1 - group[t.BETA2] ** step) if group[t.BIAS_CORRECTION] else 1.0
    if group[t.AFTER_UPDATE]:
        gain = f32(root_correction / mean_correction * (1 - group[t.LR] * group[t.DIRECTION_DECAY]))
        root_gain = f32(1)
    else:
        gain = f32(1 / mean_correction)
        root_gain = f32(1 / root_correction)
    eps = f32(group[t.EPS])
    decay = f32(group[t.DIRECTION_DECAY])
    for i in range(weights.size):
        out[i] = gain * mean[i] / (np.sqrt(mean_square[i]) * root_gain + eps) + decay * weights[i]


@_kernel
def _advance_sgd(tensor: NDArray, start: int, group: NDArray, unscale: f32, clip: f32) -> float:
    """Update one block of the momentum buffer, and return the sum of squares of the direction.

    One loop does both, since SGD does so little with an element that reading it twice would be noticeably slower.
    """
    # Without decay the weights are multiplied by 0. The gradient then stands in, so that they need not be read.
    weights = _block(tensor, t.WEIGHT if group[t.GRADIENT_DECAY] else t.GRADIENT, start)
    gradient = _block(tensor, t.GRADIENT, start)
    buffer = _block(tensor, t.FIRST_MOMENT, start)
    bound = f32(group[t.MAX_GRAD_VALUE])
    decay = f32(group[t.GRADIENT_DECAY])
    largest = f32(group[t.SATURATION])
    momentum = f32(group[t.BETA1])
    gradient_factor, buffer_factor = _sgd_factors(group)
    is_first_step = _steps(tensor)[0] == 0
    keep = f32(0) if is_first_step else momentum
    take = f32(1) if is_first_step else f32(1 - group[t.DAMPENING])
    direction_squares = 0.0
    for first in range(0, weights.size, _RUN):
        run_weights = weights[first : first + _RUN]
        run_gradient = gradient[first : first + _RUN]
        run_buffer = buffer[first : first + _RUN]
        _look_ahead(run_gradient)
        _look_ahead(run_buffer)
        direction_part = f32(0)
        for i in range(run_weights.size):
            direction = _clipped(run_gradient[i], unscale, bound, clip, largest) + decay * run_weights[i]
            if momentum:
                updated = keep * run_buffer[i] + take * direction
                run_buffer[i] = updated
                direction = gradient_factor * direction + buffer_factor * updated
            direction_part += direction * direction
        direction_squares += float(direction_part)
    return direction_squares


@_exact
def _sgd_factors(group: NDArray) -> tuple[f32, f32]:
    """Return the factors by which the gradient and the momentum buffer enter SGD's direction."""
    momentum = group[t.BETA1]
    if momentum and not group[t.NESTEROV]:
        return f32(0), f32(1)
    return f32(1), f32(momentum)


@_exact
def _sgd_direction(tensor: NDArray, start: int, group: NDArray, unscale: f32, clip: f32, out: NDArray) -> NDArray:
    """Return one block of SGD's direction, which is either the updated momentum buffer itself or `out`."""
    weights = _block(tensor, t.WEIGHT, start)
    gradient = _block(tensor, t.GRADIENT, start)
    buffer = _block(tensor, t.FIRST_MOMENT, start)
    bound = f32(group[t.MAX_GRAD_VALUE])
    decay = f32(group[t.GRADIENT_DECAY])
    largest = f32(group[t.SATURATION])
    gradient_factor, buffer_factor = _sgd_factors(group)
    if not gradient_factor:
        return buffer
    for i in range(weights.size):
        out[i] = _clipped(gradient[i], unscale, bound, clip, largest) + decay * weights[i]
        if buffer_factor:
            out[i] += buffer_factor * buffer[i]
    return out


@_exact
def advance(
    blocks: NDArray, sums: NDArray, tensors: NDArray, groups: NDArray, adam: bool, unscale: float, clip: float
) -> None:
    """Update the moments, and store in `sums` each block's sums of squares of the direction and of the weights.

    For SGD the latter is 0, and `apply` measures it.
    """
    scratch = np.empty(BLOCK, f32)
    # Going backward starts on the blocks that `measure` left in the cache, and ends where `apply` starts.
    for b in range(len(blocks) - 1, -1, -1):
        tensor = tensors[blocks[b, 0]]
        start = blocks[b, 1]
        group = groups[tensor[t.GROUP]]
        weights = _block(tensor, t.WEIGHT, start)
        if adam:
            _advance_adam(tensor, start, group, f32(unscale), f32(clip))
            _adam_direction(tensor, start, group, _steps(tensor)[0] + 1.0, scratch)
            sums[b, 0] = _squares(scratch[: weights.size])
            sums[b, 1] = _squares(weights)
        else:
            sums[b, 0] = _advance_sgd(tensor, start, group, f32(unscale), f32(clip))
            sums[b, 1] = 0
            if not _fits_float32(sums[b, 0]):
                direction = _sgd_direction(tensor, start, group, f32(unscale), f32(clip), scratch)
                sums[b, 0] = _squares(direction[: weights.size])


@_unfused
def _subtract(weights: NDArray, direction: NDArray, step_size: f32) -> float:
    """Subtract one block's step from its weights, and return the sum of squares that they had before."""
    total = 0.0
    for first in range(0, weights.size, _RUN):
        run_weights = weights[first : first + _RUN]
        run_direction = direction[first : first + _RUN]
        _look_ahead(run_weights)
        _look_ahead(run_direction)
        part = f32(0)
        for i in range(run_weights.size):
            weight = run_weights[i]
            part += weight * weight
            run_weights[i] = weight - step_size * run_direction[i]
        total += float(part)
    return total


@_exact
def _squares_before_step(weights: NDArray, direction: NDArray, step_size: f32) -> float:
    """Return in float64 the sum of squares that the weights had before `_subtract`, up to the step's rounding."""
    total = 0.0
    for i in range(weights.size):
        total += np.float64(weights[i] + step_size * direction[i]) ** 2
    return total


@_exact
def apply(
    blocks: NDArray, sums: NDArray, tensors: NDArray, factors: NDArray, groups: NDArray, adam: bool, unscale: float,
    clip: float,
) -> None:  # fmt: skip
    """Subtract the step from the weights. A tensor's `factors` are its step size and a factor for its momentum.

    Column 1 of `sums` gets each block's sum of squares of the weights before the step.
    """
    scratch = np.empty(BLOCK, f32)
    for b in range(len(blocks)):
        tensor = tensors[blocks[b, 0]]
        start = blocks[b, 1]
        group = groups[tensor[t.GROUP]]
        weights = _block(tensor, t.WEIGHT, start)
        if adam:
            _adam_direction(tensor, start, group, _steps(tensor)[0] + 1.0, scratch)
            direction = scratch
        else:
            direction = _sgd_direction(tensor, start, group, f32(unscale), f32(clip), scratch)
        step_size = f32(factors[blocks[b, 0], 0])
        sums[b, 0] = 0
        sums[b, 1] = _subtract(weights, direction, step_size)
        if not _fits_float32(sums[b, 1]):
            sums[b, 1] = _squares_before_step(weights, direction, step_size)
        momentum_factor = f32(factors[blocks[b, 0], 1])
        if momentum_factor != 1:
            buffer = _block(tensor, t.FIRST_MOMENT, start)
            for i in range(buffer.size):
                buffer[i] *= momentum_factor


@_exact
def add_up(blocks: NDArray, sums: NDArray, tensors: int) -> NDArray:
    """Add up the two sums of each block into those of its tensor."""
    totals = np.zeros((tensors, 2))
    for b in range(len(blocks)):
        totals[blocks[b, 0], 0] += sums[b, 0]
        totals[blocks[b, 0], 1] += sums[b, 1]
    return totals


@_exact
def count_step(tensors: NDArray) -> None:
    """Add 1 to every tensor's count of steps."""
    for tensor in tensors:
        _steps(tensor)[0] += 1
