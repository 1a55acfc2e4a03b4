"""One optimizer step in stock torch, for any rule, dtype and device.

A built-in rule works on lists of tensors and never waits for a GPU. Any other rule changes its state as it goes, so the
step first waits to learn whether the gradient is finite.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asr.optim import _limits
from asr.optim._step import Step


class Alike(NamedTuple):
    """The active tensors that share a parameter group and a dtype, which torch's `_foreach` ops take in one launch."""

    group: int
    rows: list[int]  # their places in `Step.active`
    flat_gradient: Tensor  # a copy of all their gradients, end to end
    gradients: list[Tensor]  # views of it


# From a step, its clipped gradients and whether they were finite, to the direction of each active tensor.
Directions = Callable[[Step, list[Alike], Tensor], list[Tensor]]


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in the precision that a step is computed in, which is at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def in_step_order(batches: Sequence[Alike], tensors: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Merge a list of tensors for each of `batches` into one list that matches `Step.active`."""
    by_row = {
        row: x for batch, own in zip(batches, tensors, strict=True) for row, x in zip(batch.rows, own, strict=True)
    }
    return [by_row[row] for row in range(len(by_row))]


def run(step: Step, directions_of: Directions) -> Tensor:
    """Take the step, and return the values of its report."""
    batches = _copy_gradients(step)
    gradient_sums = step.over_ranks(_clamp_and_measure(step, batches))
    clip = _limits.clip(gradient_sums, step.groups[0].max_grad_norm)
    largest = step.groups[0].saturation
    for batch in batches:
        batch.flat_gradient.mul_(clip.factor).masked_fill_(~clip.finite, 0).clamp_(-largest, largest)
    step.skipped_steps.add_(~clip.finite)

    directions = directions_of(step, batches, clip.finite)
    weights = [slot.param for slot in step.active]
    step_sums = torch.stack([_squares(directions, step), _squares(weights, step)], 1)
    limits = _limits.limit(step, clip, gradient_sums, step.over_ranks(step_sums.where(clip.finite, 0)))

    for weight, direction, size in zip(weights, directions, limits.step_sizes.where(clip.finite, 0), strict=True):
        weight.addcmul_(direction, size, value=-1)
    for row, slot in enumerate(step.active):
        if step.groups[slot.group].shrink_momentum:
            step.states[row]["momentum_buffer"].mul_(limits.layer_factors[row])
    return limits.report.to(torch.promote_types(step.layout.slots[0].param.dtype, torch.float32))


def _copy_gradients(step: Step) -> list[Alike]:
    """Return unscaled copies of the gradients in at least float32, so that `.grad` stays as it is."""
    rows_by_kind = defaultdict(list)
    for row, (slot, gradient) in enumerate(zip(step.active, step.gradients, strict=True)):
        rows_by_kind[slot.group, gradient.dtype].append(row)
    batches = []
    for (group, _), rows in rows_by_kind.items():
        originals = [step.gradients[row] for row in rows]
        flat = widened(torch.cat([gradient.reshape(-1) for gradient in originals]))
        if step.grad_scale is not None:
            flat /= step.grad_scale.reshape(())
        parts = flat.split([gradient.numel() for gradient in originals])
        views = [part.view(gradient.shape) for part, gradient in zip(parts, originals, strict=True)]
        batches.append(Alike(group, rows, flat, views))
    return batches


def _clamp_and_measure(step: Step, batches: list[Alike]) -> Tensor:
    """Apply max_grad_value, and return each gradient's sum of squares beside its count of clamped elements."""
    sums = torch.zeros(len(step.active), 2, dtype=torch.float64, device=step.device)
    for batch in batches:
        bound = step.groups[batch.group].max_grad_value
        if bound < math.inf:
            flat = batch.flat_gradient
            for row, gradient in zip(batch.rows, batch.gradients, strict=True):
                sums[row, 1] = (gradient.abs() > bound).sum()
            flat.copy_(flat.clamp(-bound, bound).where(flat.isfinite(), flat))  # the clamp must not hide an infinity
    sums[:, 0] = _squares(in_step_order(batches, [batch.gradients for batch in batches]), step)
    return sums


def _squares(tensors: list[Tensor], step: Step) -> Tensor:
    """Return each tensor's sum of squares in float64, where it cannot overflow."""
    if not tensors:
        return torch.zeros(0, dtype=torch.float64, device=step.device)
    return torch.stack(torch._foreach_norm(tensors, 2, torch.float64)).square()
