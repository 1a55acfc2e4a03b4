"""The small Triton kernels between the passes: the clip, the caps and the report.

Their twin in plain torch is asr.optim._limits.
"""

import triton
import triton.language as tl

from asr.ops.update import gpu_tables as t

WARPS = 16
_SPAN = tl.constexpr(4096)


@triton.jit
def _total(values: tl.tensor, first: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Return the sum of values[2 * first : 2 * stop : 2]."""
    total = tl.zeros((_SPAN,), tl.float64)
    for start in range(first, stop, _SPAN):
        index = start + tl.arange(0, _SPAN)
        total += tl.load(values + 2 * index, index < stop, 0)
    return tl.sum(total, 0)


@triton.jit
def _factor(size: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.where(size > bound, bound / size, 1.0)


@triton.jit
def _corrections(tensor: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the factors of Adam's coming step for its first moment and for the root of its second."""
    group = groups + tl.load(tensor + t.GROUP) * t.GROUP_COLUMNS
    step = tl.load(tl.load(tensor + t.STEP).to(tl.pointer_type(tl.float32))).to(tl.float64) + 1
    corrected = tl.load(group + t.BIAS_CORRECTION)
    after = tl.load(group + t.AFTER_UPDATE) != 0
    first = 1 - corrected * tl.exp(step * tl.log(tl.load(group + t.BETA1)))
    second = tl.sqrt(1 - corrected * tl.exp(step * tl.log(tl.load(group + t.BETA2))))
    gain = tl.where(after, second * (1 - tl.load(group + t.LR) * tl.load(group + t.DIRECTION_DECAY)), 1.0)
    return gain / first, tl.where(after, 1.0, 1 / second)


@triton.jit(do_not_specialize=["skipped_steps", "blocks", "count", "figures"])
def clip(
    gradient_sums: tl.tensor, tensors: tl.tensor, groups: tl.tensor, decisions: tl.tensor, corrections: tl.tensor,
    report: tl.tensor, skipped_steps: tl.tensor, blocks: int, count: int, figures: int,
) -> None:  # fmt: skip
    """Decide whether to skip the step and how far to clip the gradient, and report both.

    This also works out each tensor's bias corrections, whose float64 powers would slow the passes down.
    """
    tl.static_assert(t.LAYOUT == 1)
    for start in range(t.SCALARS, figures, 512):  # a tensor without a gradient keeps this trust ratio
        tl.store(report + start + tl.arange(0, 512), 1.0, start + tl.arange(0, 512) < figures)
    for start in range(0, count, 512):
        number = start + tl.arange(0, 512)
        gain, root_gain = _corrections(tensors + tl.minimum(number, count - 1) * t.TENSOR_COLUMNS, groups)
        tl.store(corrections + 2 * number, gain, number < count)
        tl.store(corrections + 2 * number + 1, root_gain, number < count)
    norm = tl.sqrt(_total(gradient_sums, 0, blocks))
    ok = norm < float("inf")
    factor = tl.where(ok, _factor(norm, tl.load(groups + t.MAX_GRAD_NORM)), 1.0)
    skipped = tl.where(ok, 0, 1).to(tl.int64)
    before = tl.load(skipped_steps)
    tl.debug_barrier()
    tl.store(skipped_steps, before + skipped)
    tl.store(decisions + t.OK, ok.to(tl.float64))
    tl.store(decisions + t.CLIP, factor)
    tl.store(report + t.GRAD_NORM, norm)
    tl.store(report + t.CLIP_FACTOR, factor)
    tl.store(report + t.CLAMPED, tl.where(ok, _total(gradient_sums + 1, 0, blocks), 0.0))
    tl.store(report + t.SKIPPED, skipped.to(tl.float32))
    tl.store(report + t.CONSTRAINT, 0.0)


@triton.jit
def limit_layers(
    layer_starts: tl.tensor, members: tl.tensor, block_starts: tl.tensor, tensors: tl.tensor, groups: tl.tensor,
    gradient_sums: tl.tensor, direction_sums: tl.tensor, decisions: tl.tensor,
    factors: tl.tensor, layer_sums: tl.tensor, report: tl.tensor,
) -> None:  # fmt: skip
    """Store each tensor's learning rate after the trust ratio and its layer's cap, and count its step.

    Each program takes one layer.
    """
    tl.static_assert(t.LAYOUT == 1)
    layer = tl.program_id(0)
    layers = tl.num_programs(0)
    ok = tl.load(decisions + t.OK) != 0
    rows = report + t.SCALARS + layer
    begin = tl.load(layer_starts + layer)
    end = tl.load(layer_starts + layer + 1)
    gradient = tl.zeros((), tl.float64)
    weight = tl.zeros((), tl.float64)
    proposed = tl.zeros((), tl.float64)
    cap = tl.full((), float("inf"), tl.float64)
    for member in range(begin, end):
        number = tl.load(members + member)
        tensor = tensors + number * t.TENSOR_COLUMNS
        first = tl.load(block_starts + number)
        stop = tl.load(block_starts + number + 1)
        group = groups + tl.load(tensor + t.GROUP) * t.GROUP_COLUMNS
        direction_squares = tl.where(ok, _total(direction_sums, first, stop), 0.0)
        weight_squares = tl.where(ok, _total(direction_sums + 1, first, stop), 0.0)
        ratio = tl.sqrt(weight_squares / direction_squares)
        ratio = tl.maximum(tl.minimum(ratio, tl.load(group + t.RATIO_MAX)), tl.load(group + t.RATIO_MIN))
        ratio = tl.where((tl.load(group + t.TRUST) != 0) & (weight_squares > 0) & (direction_squares > 0), ratio, 1.0)
        learning_rate = tl.load(group + t.LR) * ratio
        tl.store(factors + 2 * number, learning_rate)
        tl.store(report + t.SCALARS + t.LAYER_ROWS * layers + tl.load(tensor + t.SLOT), ratio)
        gradient += _total(gradient_sums, first, stop)
        weight += weight_squares
        proposed += learning_rate * learning_rate * direction_squares
        cap = tl.minimum(cap, tl.load(group + t.MAX_CHANGE_PER_LAYER))
    factor = _factor(tl.sqrt(proposed), cap)
    tl.debug_barrier()
    for member in range(begin, end):
        number = tl.load(members + member)
        tensor = tensors + number * t.TENSOR_COLUMNS
        shrinks = tl.load(groups + tl.load(tensor + t.GROUP) * t.GROUP_COLUMNS + t.SHRINK_MOMENTUM) != 0
        step = tl.load(tensor + t.STEP).to(tl.pointer_type(tl.float32))
        capped_learning_rate = tl.load(factors + 2 * number) * factor
        count = tl.load(step) + ok.to(tl.float32)
        tl.debug_barrier()  # every warp reads these before one overwrites them
        tl.store(factors + 2 * number, capped_learning_rate)
        tl.store(factors + 2 * number + 1, tl.where(shrinks, factor, 1.0))
        tl.store(step, count)
    tl.store(layer_sums + 2 * layer, proposed)
    tl.store(layer_sums + 2 * layer + 1, proposed * factor * factor)
    tl.store(rows + t.LAYER_GRAD_NORM * layers, tl.sqrt(gradient))
    tl.store(rows + t.LAYER_WEIGHT_NORM * layers, tl.sqrt(weight))
    tl.store(rows + t.LAYER_PROPOSED * layers, tl.sqrt(proposed))
    tl.store(rows + t.LAYER_FACTOR * layers, factor)


@triton.jit(do_not_specialize=["layers"])
def limit_model(layer_sums: tl.tensor, groups: tl.tensor, decisions: tl.tensor, report: tl.tensor, layers: int) -> None:
    """Decide the factor of the cap on the whole model's change, and report the changes that result."""
    tl.static_assert(t.LAYOUT == 1)
    capped = tl.sqrt(_total(layer_sums + 1, 0, layers))
    factor = _factor(capped, tl.load(groups + t.MAX_CHANGE))
    tl.store(decisions + t.MODEL, factor)
    tl.store(report + t.PROPOSED, tl.sqrt(_total(layer_sums, 0, layers)))
    tl.store(report + t.MODEL_FACTOR, factor)
    tl.store(report + t.CHANGE, capped * factor)
    for start in range(0, layers, _SPAN):
        layer = start + tl.arange(0, _SPAN)
        change = tl.sqrt(tl.load(layer_sums + 2 * layer + 1, layer < layers, 0)) * factor
        tl.store(report + t.SCALARS + t.LAYER_CHANGE * layers + layer, change, layer < layers)
