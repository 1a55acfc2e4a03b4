"""One optimizer step in stock torch, for any rule, dtype and device.

It never waits for a GPU to learn whether the gradient is finite. If not, the rules get zeros and keep their state.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asr.optim import _limits
from asr.optim._layout import Slot
from asr.optim._rule import Alike, Rule, widened
from asr.optim._step import Step


class Batch(NamedTuple):
    """The active tensors that share a parameter group, a rule and a dtype."""

    group: int
    rule: Rule
    rows: list[int]  # their places in `Step.active`
    flat_gradient: Tensor  # a copy of all their gradients, end to end
    gradients: list[Tensor]  # views of it

    def alike(self, step: Step) -> Alike:
        """Return these tensors as their rule takes them."""
        slots = [step.active[row] for row in self.rows]
        return Alike(
            group=step.param_groups[self.group],
            weights=[widened(slot.param) for slot in slots],
            gradients=self.gradients,
            states=[step.states[row] for row in self.rows],
            params=[step.layout.slots[slot.number].param for slot in slots],
            numbers=[slot.number for slot in slots],
            sharding=step.layout.sharding,
        )


# From a step, its clipped gradients and whether they were finite, to the direction of each active tensor.
Directions = Callable[[Step, list[Batch], Tensor], list[Tensor]]


def in_step_order(batches: Sequence[Batch], tensors: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Merge a list of tensors for each of `batches` into one list that matches `Step.active`."""
    by_row = {
        row: x for batch, own in zip(batches, tensors, strict=True) for row, x in zip(batch.rows, own, strict=True)
    }
    return [by_row[row] for row in range(len(by_row))]


def run(step: Step, rule_of: Callable[[Slot], Rule], clip_of: _limits.Clipping, directions_of: Directions) -> Tensor:
    """Take the step, and return the values of its report."""
    batches = _copy_gradients(step, rule_of)
    gradient_sums = step.over_ranks(_clamp_and_measure(step, batches))
    clip = clip_of(step, gradient_sums)
    for batch in batches:
        largest = step.groups[batch.group].saturation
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


def _copy_gradients(step: Step, rule_of: Callable[[Slot], Rule]) -> list[Batch]:
    """Return unscaled copies of the gradients in at least float32, so that `.grad` stays as it is."""
    rows_by_kind = defaultdict(list)
    for row, (slot, gradient) in enumerate(zip(step.active, step.gradients, strict=True)):
        rows_by_kind[slot.group, rule_of(slot), gradient.dtype].append(row)
    batches = []
    for (group, rule, _), rows in rows_by_kind.items():
        originals = [step.gradients[row] for row in rows]
        flat = widened(torch.cat([gradient.reshape(-1) for gradient in originals]))
        if step.grad_scale is not None:
            flat /= step.grad_scale.reshape(())
        parts = flat.split([gradient.numel() for gradient in originals])
        views = [part.view(gradient.shape) for part, gradient in zip(parts, originals, strict=True)]
        batches.append(Batch(group, rule, rows, flat, views))
    return batches


def _clamp_and_measure(step: Step, batches: list[Batch]) -> Tensor:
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
