"""numba kernels over float32 tensors, found by address. Each takes a run of blocks, so threads can share the work."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from asr.ops.update import tables as t

assert t.LAYOUT == 1
BLOCK = 2**16
_RUN = 2048  # elements summed in float32 before the sum moves to float64

# Sums may be reordered, which vectorises them; NaN and infinity keep their meaning.
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# No reordering: g * unscale * clip must not become g * (unscale * clip), which can underflow.
_exact = numba.njit(cache=True, nogil=True, error_model="numpy")
f32 = np.float32


def _cast_to_pointer(typing_context: Any, address: Any) -> Any:
    pointer = numba.types.CPointer(numba.float32)
    return pointer(address), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(pointer)
    )


_pointer: Any = intrinsic(_cast_to_pointer)


@_exact
def _block(tensor: NDArray, column: int, start: int) -> NDArray:
    return numba.carray(_pointer(tensor[column] + 4 * start), min(BLOCK, tensor[t.SIZE] - start))


@_exact
def _steps(tensor: NDArray) -> NDArray:
    return numba.carray(_pointer(tensor[t.STEP]), 1)


@_exact
def _clipped(gradient: f32, unscale: f32, bound: f32, clip: f32, largest: f32) -> f32:
    return min(max(min(max(gradient * unscale, -bound), bound) * clip, -largest), largest)


@_exact
def _fits_float32(squares: float) -> bool:
    return 1e-25 < squares < np.inf


@_kernel
def _squares(values: NDArray) -> float:
    total = 0.0
    for first in range(0, values.size, _RUN):
        run, part = values[first : first + _RUN], f32(0)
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
    """sums[block] = the gradient's sum of squares, and the number of clamped elements."""
    for b in range(len(blocks)):
        tensor = tensors[blocks[b, 0]]
        g, bound = _block(tensor, t.GRADIENT, blocks[b, 1]), groups[tensor[t.GROUP], t.MAX_GRAD_VALUE]
        total, clamped = _squares(g) * unscale * unscale, 0
        if bound < np.inf and np.isfinite(total):  # the clamp must not hide an infinity
            total = 0.0
            for i in range(g.size):
                size = abs(g[i] * unscale)
                total += min(size, bound) ** 2
                clamped += size > bound
        sums[b, 0], sums[b, 1] = total, clamped


@_exact
def _advance_adam(tensor: NDArray, start: int, group: NDArray, unscale: f32, clip: f32) -> None:
    w, g = _block(tensor, t.WEIGHT, start), _block(tensor, t.GRADIENT, start)
    m, v = _block(tensor, t.FIRST_MOMENT, start), _block(tensor, t.SECOND_MOMENT, start)
    bound, decay = f32(group[t.MAX_GRAD_VALUE]), f32(group[t.GRADIENT_DECAY])
    largest = f32(group[t.SATURATION])
    keep1, keep2 = f32(group[t.BETA1]), f32(group[t.BETA2])
    take1, take2 = f32(1 - group[t.BETA1]), f32(1 - group[t.BETA2])
    for i in range(w.size):
        d = _clipped(g[i], unscale, bound, clip, largest) + decay * w[i]
        m[i] = keep1 * m[i] + take1 * d
        v[i] = keep2 * v[i] + take2 * d * d


@_exact
def _adam_direction(tensor: NDArray, start: int, group: NDArray, step: float, out: NDArray) -> None:
    w = _block(tensor, t.WEIGHT, start)
    m, v = _block(tensor, t.FIRST_MOMENT, start), _block(tensor, t.SECOND_MOMENT, start)
    first = 1 - group[t.BETA1] ** step if group[t.BIAS_CORRECTION] else 1.0
    second = np.sqrt(1 - group[t.BETA2] ** step) if group[t.BIAS_CORRECTION] else 1.0
    gain, root_gain = f32(1 / first), f32(1 / second)
    if group[t.AFTER_UPDATE]:
        gain, root_gain = f32(second / first * (1 - group[t.LR] * group[t.DIRECTION_DECAY])), f32(1)
    eps, decay = f32(group[t.EPS]), f32(group[t.DIRECTION_DECAY])
    for i in range(w.size):
        out[i] = gain * m[i] / (np.sqrt(v[i]) * root_gain + eps) + decay * w[i]


@_kernel
def _advance_sgd(tensor: NDArray, start: int, group: NDArray, unscale: f32, clip: f32) -> tuple[float, float]:
    """One loop, since SGD does so little with an element that a second pass over it would show."""
    w, g, m = _block(tensor, t.WEIGHT, start), _block(tensor, t.GRADIENT, start), _block(tensor, t.FIRST_MOMENT, start)
    bound, decay, largest = f32(group[t.MAX_GRAD_VALUE]), f32(group[t.GRADIENT_DECAY]), f32(group[t.SATURATION])
    momentum, (of_gradient, of_buffer) = f32(group[t.BETA1]), _sgd_shares(group)
    keep, take = (momentum, f32(1 - group[t.DAMPENING])) if _steps(tensor)[0] else (f32(0), f32(1))
    direction_squares = weight_squares = 0.0
    for first in range(0, w.size, _RUN):
        ws, gs, ms = w[first : first + _RUN], g[first : first + _RUN], m[first : first + _RUN]
        direction_part = weight_part = f32(0)
        for i in range(ws.size):
            d = _clipped(gs[i], unscale, bound, clip, largest) + decay * ws[i]
            if momentum:
                buffer = keep * ms[i] + take * d
                d, ms[i] = of_gradient * d + of_buffer * buffer, buffer
            direction_part += d * d
            weight_part += ws[i] * ws[i]
        direction_squares += float(direction_part)
        weight_squares += float(weight_part)
    return direction_squares, weight_squares


@_exact
def _sgd_shares(group: NDArray) -> tuple[f32, f32]:
    """How much of the gradient and of the momentum buffer makes the direction."""
    return (f32(1), f32(group[t.BETA1])) if group[t.NESTEROV] or not group[t.BETA1] else (f32(0), f32(1))


@_exact
def _sgd_direction(tensor: NDArray, start: int, group: NDArray, unscale: f32, clip: f32, out: NDArray) -> NDArray:
    w, g, m = _block(tensor, t.WEIGHT, start), _block(tensor, t.GRADIENT, start), _block(tensor, t.FIRST_MOMENT, start)
    bound, decay, largest = f32(group[t.MAX_GRAD_VALUE]), f32(group[t.GRADIENT_DECAY]), f32(group[t.SATURATION])
    of_gradient, of_buffer = _sgd_shares(group)
    if not of_gradient:
        return m
    for i in range(w.size):
        out[i] = _clipped(g[i], unscale, bound, clip, largest) + decay * w[i]
        if of_buffer:
            out[i] += of_buffer * m[i]
    return out


@_exact
def advance(
    blocks: NDArray, sums: NDArray, tensors: NDArray, groups: NDArray, adam: bool, unscale: float, clip: float
) -> None:
    """Update the moments. sums[block] = the sums of squares of the direction and of the weights."""
    direction = np.empty(BLOCK, f32)
    for b in range(len(blocks) - 1, -1, -1):  # backward: where one pass ends, the next finds the cache warm
        tensor, start = tensors[blocks[b, 0]], blocks[b, 1]
        group, w = groups[tensor[t.GROUP]], _block(tensor, t.WEIGHT, start)
        if adam:
            _advance_adam(tensor, start, group, f32(unscale), f32(clip))
            _adam_direction(tensor, start, group, _steps(tensor)[0] + 1.0, direction)
            sums[b, 0], sums[b, 1] = _squares(direction[: w.size]), _squares(w)
        else:
            sums[b, 0], sums[b, 1] = _advance_sgd(tensor, start, group, f32(unscale), f32(clip))
            if not (_fits_float32(sums[b, 0]) and _fits_float32(sums[b, 1])):
                again = _sgd_direction(tensor, start, group, f32(unscale), f32(clip), direction)
                sums[b, 0], sums[b, 1] = _squares(again[: w.size]), _squares(w)


@_exact
def apply(
    blocks: NDArray, factors: NDArray, tensors: NDArray, groups: NDArray, adam: bool, unscale: float, clip: float
) -> None:
    """Subtract factors[block, 0] times the direction, and scale the momentum by factors[block, 1]."""
    direction = scratch = np.empty(BLOCK, f32)
    for b in range(len(blocks)):
        tensor, start = tensors[blocks[b, 0]], blocks[b, 1]
        group, w = groups[tensor[t.GROUP]], _block(tensor, t.WEIGHT, start)
        if adam:
            _adam_direction(tensor, start, group, _steps(tensor)[0] + 1.0, direction)
        else:
            direction = _sgd_direction(tensor, start, group, f32(unscale), f32(clip), scratch)
        rate, shrink = f32(factors[b, 0]), f32(factors[b, 1])
        for i in range(w.size):
            w[i] -= rate * direction[i]
        if shrink != 1:
            m = _block(tensor, t.FIRST_MOMENT, start)
            for i in range(m.size):
                m[i] *= shrink


@_exact
def count_step(tensors: NDArray) -> None:
    for tensor in tensors:
        _steps(tensor)[0] += 1
