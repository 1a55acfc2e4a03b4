"""Triton kernels that pass over all tensors, found by address: one program a block.

Sums of squares are float64, which cannot overflow, and are stored block by block instead of added
atomically, so a step repeats bit for bit.
"""

import triton
import triton.language as tl

from asr.ops.update import gpu_tables as t

BLOCK = 4096
MEASURE, ADVANCE, APPLY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _elements(
    tensor: tl.tensor, column: tl.constexpr, index: tl.tensor, DTYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    base = tl.load(tensor + column).to(tl.pointer_type(DTYPE))
    if WHOLE:
        base = tl.multiple_of(base, 16)
    return base + index


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0).to(tl.float32)


@triton.jit
def _only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    # Through an integer, since Triton's interpreter cannot broadcast the result of comparing two floats.
    return mask & (condition.to(tl.int32) != 0)


@triton.jit
def _setting(group: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(group + column).to(tl.float32)


@triton.jit
def _squares(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float64)
    return tl.sum(wide * wide, 0)


@triton.jit
def _clamped(g: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(g, -bound), bound)


@triton.jit
def _adam_direction(m: tl.tensor, v: tl.tensor, w: tl.tensor, group: tl.tensor, step: tl.tensor) -> tl.tensor:
    corrected, after = tl.load(group + t.BIAS_CORRECTION), tl.load(group + t.AFTER_UPDATE) != 0
    first = 1 - corrected * tl.exp(step.to(tl.float64) * tl.log(tl.load(group + t.BETA1)))
    second = tl.sqrt(1 - corrected * tl.exp(step.to(tl.float64) * tl.log(tl.load(group + t.BETA2))))
    gain = tl.where(after, second * (1 - tl.load(group + t.LR) * tl.load(group + t.DIRECTION_DECAY)), 1.0) / first
    root = tl.sqrt(v) * tl.where(after, 1.0, 1 / second).to(tl.float32) + _setting(group, t.EPS)
    return gain.to(tl.float32) * m / root + _setting(group, t.DIRECTION_DECAY) * w


@triton.jit
def _pass(
    tensor: tl.tensor, group: tl.tensor, index: tl.tensor, inside: tl.tensor, unscale: tl.tensor,
    decisions: tl.tensor, factors: tl.tensor, sums: tl.tensor,
    PASS: tl.constexpr, ADAM: tl.constexpr, DTYPE: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    gradients = _elements(tensor, t.GRADIENT, index, DTYPE, WHOLE)
    if PASS == MEASURE:
        raw = _read(gradients, inside) * unscale
        g = _clamped(raw, _setting(group, t.MAX_GRAD_VALUE))
        tl.store(sums, _squares(tl.where(tl.abs(raw) < float("inf"), g, raw)))  # the clamp must not hide an infinity
        tl.store(sums + 1, tl.sum((g != raw).to(tl.int32), 0).to(tl.float64))
    else:
        weights = _elements(tensor, t.WEIGHT, index, DTYPE, WHOLE)
        firsts = _elements(tensor, t.FIRST_MOMENT, index, tl.float32, WHOLE)
        step = tl.load(tl.load(tensor + t.STEP).to(tl.pointer_type(tl.float32)))
        beta1, nesterov = _setting(group, t.BETA1), _setting(group, t.NESTEROV) != 0
        w = _read(weights, inside)
        if ADAM:
            uses_gradient, uses_moment = inside, inside
        else:
            uses_gradient = inside if PASS == ADVANCE else _only_if(inside, nesterov | (beta1 == 0))
            uses_moment = _only_if(inside, beta1 != 0)
        m = _read(firsts, uses_moment)
        if not ADAM or PASS == ADVANCE:
            d = _clamped(_read(gradients, uses_gradient) * unscale, _setting(group, t.MAX_GRAD_VALUE))
            d = _clamped(d * tl.load(decisions + t.CLIP).to(tl.float32), _setting(group, t.SATURATION))
            d += _setting(group, t.GRADIENT_DECAY) * w
        if ADAM:
            seconds = _elements(tensor, t.SECOND_MOMENT, index, tl.float32, WHOLE)
            v = _read(seconds, inside)
            if PASS == ADVANCE:
                m = beta1 * m + (1 - tl.load(group + t.BETA1)).to(tl.float32) * d
                v = _setting(group, t.BETA2) * v + (1 - tl.load(group + t.BETA2)).to(tl.float32) * d * d
                tl.store(seconds, v, inside)
                step += 1  # the stored count rises between this pass and the last
            direction = _adam_direction(m, v, w, group, step)
        else:
            if PASS == ADVANCE:
                m = tl.where(step == 0, d, beta1 * m + (1 - tl.load(group + t.DAMPENING)).to(tl.float32) * d)
            direction = tl.where(beta1 == 0, d, tl.where(nesterov, d + beta1 * m, m))
        if PASS == ADVANCE:
            tl.store(firsts, m, uses_moment)
            tl.store(sums, _squares(tl.where(inside, direction, 0.0)))
            tl.store(sums + 1, _squares(w))
        else:
            tl.store(weights, w - (tl.load(factors) * tl.load(decisions + t.MODEL)).to(tl.float32) * direction, inside)
            if not ADAM:
                shrink = tl.load(factors + 1).to(tl.float32)
                tl.store(firsts, m * shrink, _only_if(uses_moment, shrink != 1))


@triton.jit(do_not_specialize=["first_block"])
def over_blocks(
    blocks: tl.tensor, tensors: tl.tensor, groups: tl.tensor, grad_scale: tl.tensor,
    decisions: tl.tensor, factors: tl.tensor, sums: tl.tensor, first_block: int,
    PASS: tl.constexpr, ADAM: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """MEASURE stores each block's gradient squares and clamp count, ADVANCE its direction and weight squares."""
    tl.static_assert(t.LAYOUT == 1)
    b = first_block + tl.program_id(0)
    number, start = tl.load(blocks + 2 * b), tl.multiple_of(tl.load(blocks + 2 * b + 1), BLOCK)
    tensor = tensors + number * t.TENSOR_COLUMNS
    group = groups + tl.load(tensor + t.GROUP) * t.GROUP_COLUMNS
    size, index, unscale = tl.load(tensor + t.SIZE), start + tl.arange(0, BLOCK), 1 / tl.load(grad_scale)
    addresses = tl.load(tensor + t.WEIGHT) | tl.load(tensor + t.GRADIENT)
    addresses |= tl.load(tensor + t.FIRST_MOMENT) | tl.load(tensor + t.SECOND_MOMENT)
    if (PASS == MEASURE) | (tl.load(decisions + t.OK) != 0):
        # Only a whole, aligned block can use 16-byte loads.
        if (start + BLOCK <= size) & (addresses % 16 == 0):
            everything = tl.full((BLOCK,), 1, tl.int1)
            _pass(tensor, group, index, everything, unscale, decisions, factors + 2 * number, sums + 2 * b,
                  PASS, ADAM, DTYPE, True)  # fmt: skip
        else:
            _pass(tensor, group, index, index < size, unscale, decisions, factors + 2 * number, sums + 2 * b,
                  PASS, ADAM, DTYPE, False)  # fmt: skip
