"""Turns each tensor's sums of squares into the clip, the caps and the report, in float64 on the sums' device.

Its twins are asr.ops.update.cpu_limits in numba, and asr.ops.update.gpu_limits in Triton.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asr.ops.transfer import to_device
from asr.ops.update import tables as t
from asr.optim._step import Step


class Clip(NamedTuple):
    """The outcome of measuring the gradient."""

    norm: Tensor  # of the whole model's gradient
    finite: Tensor  # if not, the step is skipped
    factor: Tensor  # by which the gradient is multiplied


# From a step and its gradients' sums of squares to the clip.
Clipping = Callable[[Step, Tensor], Clip]


class Limits(NamedTuple):
    """The outcome of applying the caps."""

    step_sizes: Tensor  # for each active tensor: the learning rate times the trust ratio and both caps' factors
    layer_factors: Tensor  # for each active tensor: the factor of its layer's cap alone
    report: Tensor


def _factor(size: Tensor, bound: Tensor | float) -> Tensor:
    """Return what `size` must be multiplied by to stay within `bound`."""
    return torch.where(size > bound, bound / size, 1)


def clip(gradient_sums: Tensor, max_grad_norm: float) -> Clip:
    """Return the gradient's norm and its clipping factor, from each tensor's sum of squares in column 0."""
    norm = gradient_sums[:, 0].sum().sqrt()
    finite = norm.isfinite()
    return Clip(norm, finite, _factor(norm, max_grad_norm).where(finite, 1))


def limit(step: Step, clip: Clip, gradient_sums: Tensor, step_sums: Tensor) -> Limits:
    """Apply the trust ratios and both caps to the learning rates.

    Both tables have a row for each active tensor. That of `gradient_sums` holds the gradient's sum of squares and its
    count of clamped elements. That of `step_sums` holds the sums of squares of the direction and of the weights.
    """
    groups = step.group_table()
    places = [(slot.layer, slot.number, *groups[slot.group]) for slot in step.active]
    table = to_device(torch.from_numpy(np.array(places).reshape(-1, 2 + groups.shape[1]).T), step.device)
    layer, number = table[:2].long()
    settings = table[2:]
    layers = len(step.layout.layer_names)

    def layer_norms(squares: Tensor) -> Tensor:
        return squares.new_zeros(layers).index_add_(0, layer, squares).sqrt()

    direction_norm, weight_norm = step_sums.sqrt().T
    trusted = (settings[t.TRUST] != 0) & (direction_norm > 0) & (weight_norm > 0)
    ratio = (weight_norm / direction_norm).clamp(settings[t.RATIO_MIN], settings[t.RATIO_MAX]).where(trusted, 1)
    step_sizes = settings[t.LR] * ratio
    proposed = layer_norms((step_sizes * direction_norm).square())
    caps = torch.full_like(proposed, torch.inf).scatter_reduce_(0, layer, settings[t.MAX_CHANGE_PER_LAYER], "amin")
    layer_factor = _factor(proposed, caps)
    capped = proposed * layer_factor
    model_factor = _factor(capped.norm(), step.groups[0].max_change)

    scalars = {
        t.GRAD_NORM: clip.norm,
        t.CLIP_FACTOR: clip.factor,
        t.CLAMPED: gradient_sums[:, 1].sum().where(clip.finite, 0),
        t.PROPOSED: proposed.norm(),
        t.MODEL_FACTOR: model_factor,
        t.CHANGE: capped.norm() * model_factor,
        t.SKIPPED: (~clip.finite).double(),
        t.CONSTRAINT: torch.zeros_like(clip.norm),
    }
    layer_rows = {
        t.LAYER_GRAD_NORM: layer_norms(gradient_sums[:, 0]),
        t.LAYER_WEIGHT_NORM: layer_norms(step_sums[:, 1]),
        t.LAYER_PROPOSED: proposed,
        t.LAYER_FACTOR: layer_factor,
        t.LAYER_CHANGE: capped * model_factor,
    }
    report = [
        torch.stack([scalars[column] for column in range(t.SCALARS)]),
        *(layer_rows[row] for row in range(t.LAYER_ROWS)),
        ratio.new_ones(len(step.layout.slots)).index_copy_(0, number, ratio),
    ]
    own_layer_factor = layer_factor.index_select(0, layer)
    return Limits(step_sizes * own_layer_factor * model_factor, own_layer_factor, torch.cat(report))
