"""Measures and clips the gradient before it is preconditioned, so that the report and the clips mean the usual."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr.ops.transfer import to_device
from asr.optim import _limits
from asr.optim._rule import widened
from asr.optim._step import Step
from asr.optim.report import StepReport


class Clipped(NamedTuple):
    """The gradients of a step after `max_grad_value`, and what was measured of them.

    Attributes:
        gradients: The gradient of each active tensor, in at least float32.
        factor: What they are still to be multiplied by, for a GradScaler and for `max_grad_norm`. It is NaN if they
            are not finite.
        clip: The norm of the whole gradient, and the factor of `max_grad_norm` alone.
        clamped: The number of elements that were clamped.
        layer_norms: The norm of each layer's gradient.
    """

    gradients: list[Tensor]
    factor: Tensor
    clip: _limits.Clip
    clamped: Tensor
    layer_norms: Tensor

    def enter_into(self, report: StepReport) -> None:
        """Replace the report's figures of the preconditioned gradient by those of the gradient itself."""
        report.grad_norm.copy_(self.clip.norm)
        report.clip_factor.copy_(self.clip.factor)
        report.clamped.copy_(self.clamped.where(self.clip.finite, 0))
        report.layer_grad_norm.copy_(self.layer_norms)


def clipped(step: Step, groups: list[dict[str, Any]]) -> Clipped:
    """Apply the groups' `max_grad_value` to copies of the gradients, and find the factor of `max_grad_norm`."""
    scale = torch.ones((), dtype=torch.float64, device=step.device)
    if step.grad_scale is not None:
        scale = step.grad_scale.reshape(()).double()
    gradients = [widened(gradient) if gradient.itemsize < 4 else gradient for gradient in step.gradients]
    clamped = torch.zeros_like(scale)
    for row, slot in enumerate(step.active):
        if groups[slot.group]["max_grad_value"] < math.inf:
            gradient = gradients[row]
            bound = (groups[slot.group]["max_grad_value"] * scale).to(gradient.dtype)
            clamped += (gradient.abs() > bound).sum()
            gradients[row] = gradient.clamp(-bound, bound).where(gradient.isfinite(), gradient)  # keeps an infinity
    # Squares that overflow float32 would overflow the sums over frames too, so the step is skipped in any case.
    norms = torch._foreach_norm(gradients)
    squares = (torch.stack(norms).double() / scale).square()
    clip = _limits.clip(squares[:, None], groups[0]["max_grad_norm"])
    layers = to_device(torch.tensor([slot.layer for slot in step.active]), step.device)
    layer_norms = squares.new_zeros(len(step.layout.layer_names)).index_add_(0, layers, squares).sqrt()
    return Clipped(gradients, (clip.factor / scale).where(clip.finite, torch.nan), clip, clamped, layer_norms)
