"""What one optimizer step did."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from asr.ops.update import tables as t


def _scalar(index: int, doc: str) -> Any:
    return property(lambda report: report.values[..., index], doc=doc)


def _layer_row(row: int, doc: str) -> Any:
    def read(report: "StepReport") -> Tensor:
        start = t.SCALARS + row * len(report.layer_names)
        return report.values[..., start : start + len(report.layer_names)]

    return property(read, doc=doc)


@dataclass(frozen=True)
class StepReport:
    """The norms and factors of one optimizer step.

    Attributes:
        values: One vector on the parameters' device. Every figure is a view of it, so one copy fetches them all. It
            may also be a stack of such vectors, and each figure then has a leading dimension of steps.
        layer_names: The name of each layer, in the order of the per-layer figures.
        tensor_names: The name of each tensor, in the order of the trust ratios.
    """

    values: Tensor
    layer_names: tuple[str, ...]
    tensor_names: tuple[str, ...]

    grad_norm = _scalar(t.GRAD_NORM, "The gradient's global norm after the clamp and before the clip.")
    clip_factor = _scalar(t.CLIP_FACTOR, "What the clip multiplied the gradient by.")
    clamped = _scalar(t.CLAMPED, "How many elements of the gradient were clamped.")
    proposed_change = _scalar(t.PROPOSED, "The norm of the whole model's step before any cap.")
    model_factor = _scalar(t.MODEL_FACTOR, "What the whole-model cap multiplied the step by.")
    change = _scalar(t.CHANGE, "The norm of the applied step, before the constraint and any rounding to 16 bits.")
    constraint_change = _scalar(t.CONSTRAINT, "The norm of the constraint's own change.")
    layer_grad_norm = _layer_row(t.LAYER_GRAD_NORM, "Each layer's gradient norm before the clip.")
    layer_weight_norm = _layer_row(t.LAYER_WEIGHT_NORM, "Each layer's norm before the step; 0 if it took none.")
    layer_proposed_change = _layer_row(t.LAYER_PROPOSED, "The norm of each layer's step before any cap.")
    layer_factor = _layer_row(t.LAYER_FACTOR, "What each layer's own cap multiplied its step by.")
    layer_change = _layer_row(t.LAYER_CHANGE, "The norm of each layer's applied step.")

    @property
    def skipped(self) -> Tensor:
        """Whether the gradient was not finite, so that nothing changed."""
        return self.values[..., t.SKIPPED] != 0

    @property
    def layer_relative_change(self) -> Tensor:
        """Each layer's change divided by the norm of its weights, or 0 where those are all 0."""
        return torch.where(self.layer_weight_norm > 0, self.layer_change / self.layer_weight_norm, 0)

    @property
    def trust_ratio(self) -> Tensor:
        """LAMB's trust ratio for each tensor, after its bounds, or 1 where none applies."""
        return self.values[..., t.SCALARS + t.LAYER_ROWS * len(self.layer_names) :]
