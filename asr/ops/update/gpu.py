"""The optimizer's passes over all tensors in Triton. Each program takes one block of a tensor, found by its address.

Sums of squares are float64, which cannot overflow, and are stored block by block instead of added
atomically, so a step repeats bit for bit.
"""

import triton
import triton.language as tl

from asr.ops.update import gpu_tables as t

BLOCK = 2048
WARPS = 4
MEASURE, ADVANCE, APPLY, ADVANCE_AND_APPLY = (tl.constexpr(index) for index in range(4))


@triton.jit
def _elements(
    tensor: tl.tensor, column: tl.constexpr, start: tl.tensor, index: tl.tensor,
    DTYPE: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    base = tl.load(tensor + column).to(tl.pointer_type(DTYPE)) + start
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
def _pass(
    tensor: tl.tensor, group: tl.tensor, start: tl.tensor, index: tl.tensor, inside: tl.tensor, unscale: tl.tensor,
    decisions: tl.tensor, corrections: tl.tensor, factors: tl.tensor,
    PASS: tl.constexpr, ADAM: tl.constexpr, DTYPE: tl.constexpr, WHOLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Do this pass's work on some elements of one tensor, and return the two sums that `over_blocks` stores.

    As in the papers, w is the weight, g and d the gradient before and after clipping, and m and v the moments.
    """
    first_sum = tl.zeros((), tl.float64)
    second_sum = tl.zeros((), tl.float64)
    gradients = _elements(tensor, t.GRADIENT, start, index, DTYPE, WHOLE)
    if PASS == MEASURE:
        raw = _read(gradients, inside) * unscale
        g = _clamped(raw, _setting(group, t.MAX_GRAD_VALUE))
        first_sum = _squares(tl.where(tl.abs(raw) < float("inf"), g, raw))  # the clamp must not hide an infinity
        second_sum = tl.sum((g != raw).to(tl.int32), 0).to(tl.float64)
    else:
        weights = _elements(tensor, t.WEIGHT, start, index, DTYPE, WHOLE)
        firsts = _elements(tensor, t.FIRST_MOMENT, start, index, tl.float32, WHOLE)
        beta1 = _setting(group, t.BETA1)
        nesterov = _setting(group, t.NESTEROV) != 0
        w = _read(weights, inside)
        if ADAM:
            uses_gradient = inside
            uses_moment = inside
        else:
            uses_gradient = inside if PASS != APPLY else _only_if(inside, nesterov | (beta1 == 0))
            uses_moment = _only_if(inside, beta1 != 0)
        m = _read(firsts, uses_moment)
        if not ADAM or PASS != APPLY:
            d = _clamped(_read(gradients, uses_gradient) * unscale, _setting(group, t.MAX_GRAD_VALUE))
            d = _clamped(d * tl.load(decisions + t.CLIP).to(tl.float32), _setting(group, t.SATURATION))
            d += _setting(group, t.GRADIENT_DECAY) * w
        if ADAM:
            seconds = _elements(tensor, t.SECOND_MOMENT, start, index, tl.float32, WHOLE)
            v = _read(seconds, inside)
            if PASS != APPLY:
                m = beta1 * m + (1 - tl.load(group + t.BETA1)).to(tl.float32) * d
                v = _setting(group, t.BETA2) * v + (1 - tl.load(group + t.BETA2)).to(tl.float32) * d * d
                tl.store(seconds, v, inside)
            root = tl.sqrt(v) * tl.load(corrections + 1) + _setting(group, t.EPS)
            direction = tl.load(corrections) * m / root + _setting(group, t.DIRECTION_DECAY) * w
        else:
            if PASS != APPLY:
                step = tl.load(tl.load(tensor + t.STEP).to(tl.pointer_type(tl.float32)))
                m = tl.where(step == 0, d, beta1 * m + (1 - tl.load(group + t.DAMPENING)).to(tl.float32) * d)
            direction = tl.where(beta1 == 0, d, tl.where(nesterov, d + beta1 * m, m))
        if PASS == ADVANCE_AND_APPLY:
            tl.store(weights, w - _setting(group, t.LR) * direction, inside)
        if PASS != APPLY:
            tl.store(firsts, m, uses_moment)
            first_sum = _squares(tl.where(inside, direction, 0.0))
            second_sum = _squares(w)
        else:
            tl.store(weights, w - (tl.load(factors) * tl.load(decisions + t.MODEL)).to(tl.float32) * direction, inside)
            if not ADAM:
                shrink = tl.load(factors + 1).to(tl.float32)
                tl.store(firsts, m * shrink, _only_if(uses_moment, shrink != 1))
    return first_sum, second_sum


@triton.jit(do_not_specialize=["grad_scale", "first_block"])
def over_blocks(
    blocks: tl.tensor, tensors: tl.tensor, groups: tl.tensor, grad_scale: tl.tensor,
    decisions: tl.tensor, corrections: tl.tensor, factors: tl.tensor, sums: tl.tensor, first_block: int,
    PASS: tl.constexpr, ADAM: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Run one pass. All but APPLY, which changes the weights, store two sums for each block.

    MEASURE stores the gradient's squares and the number of clamped elements. ADVANCE updates the moments, and stores
    the squares of the direction and of the weight. ADVANCE_AND_APPLY also changes the weights.
    """
    tl.static_assert(t.LAYOUT == 1)
    # The second pass runs backwards, so that each starts on what the one before left in the cache.
    b = first_block + (tl.num_programs(0) - 1 - tl.program_id(0) if PASS % 2 else tl.program_id(0))
    number = tl.load(blocks + 2 * b)
    start = tl.load(blocks + 2 * b + 1)
    tensor = tensors + number * t.TENSOR_COLUMNS
    group = groups + tl.load(tensor + t.GROUP) * t.GROUP_COLUMNS
    left = tl.minimum(tl.load(tensor + t.SIZE) - start, BLOCK).to(tl.int32)
    unscale = 1 / tl.load(grad_scale)
    addresses = tl.load(tensor + t.WEIGHT) | tl.load(tensor + t.GRADIENT)
    addresses |= tl.load(tensor + t.FIRST_MOMENT) | tl.load(tensor + t.SECOND_MOMENT)
    corrections += 2 * number
    factors += 2 * number
    if (PASS == MEASURE) | (tl.load(decisions + t.OK) != 0):
        # Only a whole, aligned block can use 16-byte loads.
        if (left == BLOCK) & (addresses % 16 == 0):
            first_sum, second_sum = _pass(
                tensor, group, start, tl.arange(0, BLOCK), tl.full((BLOCK,), 1, tl.int1), unscale,
                decisions, corrections, factors, PASS, ADAM, DTYPE, True,
            )  # fmt: skip
        else:
            # This rare branch works in pieces, or it would decide how many registers the whole kernel needs.
            first_sum = tl.zeros((), tl.float64)
            second_sum = tl.zeros((), tl.float64)
            index = tl.arange(0, BLOCK // 4)
            for done in range(0, left, BLOCK // 4):
                first_part, second_part = _pass(
                    tensor, group, start + done, index, index < left - done, unscale,
                    decisions, corrections, factors, PASS, ADAM, DTYPE, False,
                )  # fmt: skip
                first_sum += first_part
                second_sum += second_part
        if PASS != APPLY:
            tl.store(sums + 2 * b, first_sum)
            tl.store(sums + 2 * b + 1, second_sum)
