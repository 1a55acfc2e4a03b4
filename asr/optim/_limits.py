"""From each tensor's sums of squares to the clip, the caps and the report. All in float64 on the CPU.

Its twin in Triton is asr.ops.update.gpu_limits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from asr.ops.update import tables as t
from asr.optim._layout import Layout, Slot


def _factor(size: NDArray, bound: NDArray) -> NDArray:
    return np.divide(bound, size, out=np.ones_like(size), where=size > bound)


@dataclass(frozen=True)
class Limits:
    rates: NDArray  # for each tensor: the learning rate times the trust ratio and both caps' factors
    layer_factors: NDArray  # for each tensor: its layer's cap alone
    report: NDArray


def clip_factor(gradient_squares: NDArray, groups: NDArray) -> float | None:
    """None when the gradient is not finite."""
    norm, bound = math.sqrt(gradient_squares.sum()), float(groups[0, t.MAX_GRAD_NORM])
    if not math.isfinite(norm):
        return None
    return bound / norm if norm > bound else 1.0


def limit(
    layout: Layout, active: Sequence[Slot], groups: NDArray, gradient_sums: NDArray, step_sums: NDArray
) -> Limits:
    """A row of `gradient_sums` is (squares, clamped elements); of `step_sums`, (direction's squares, weights')."""
    layers, layer = len(layout.layer_names), np.array([slot.layer for slot in active], dtype=np.int64)
    settings = groups[[slot.group for slot in active]]

    def layer_norms(squares: NDArray) -> NDArray:
        return np.sqrt(np.bincount(layer, squares, layers))

    direction, weight = np.sqrt(step_sums).T
    trusted = (settings[:, t.TRUST] != 0) & (direction > 0) & (weight > 0)
    ratio = (weight / np.where(trusted, direction, 1)).clip(settings[:, t.RATIO_MIN], settings[:, t.RATIO_MAX])
    ratio = np.where(trusted, ratio, 1)
    rates = settings[:, t.LR] * ratio
    proposed = layer_norms((rates * direction) ** 2)
    caps = np.full(layers, np.inf)
    np.minimum.at(caps, layer, settings[:, t.MAX_CHANGE_PER_LAYER])
    layer_factor = _factor(proposed, caps)
    capped = np.array([np.linalg.norm(proposed * layer_factor)])
    model_factor = _factor(capped, groups[:1, t.MAX_CHANGE])[0]

    clip = clip_factor(gradient_sums[:, 0], groups)
    scalars, rows, ratios = np.zeros(t.SCALARS), np.zeros((t.LAYER_ROWS, layers)), np.ones(len(layout.slots))
    scalars[t.GRAD_NORM] = np.sqrt(gradient_sums[:, 0].sum())
    scalars[t.SKIPPED] = clip is None
    scalars[[t.CLIP_FACTOR, t.CLAMPED]] = (1, 0) if clip is None else (clip, gradient_sums[:, 1].sum())
    scalars[[t.PROPOSED, t.MODEL_FACTOR, t.CHANGE]] = np.linalg.norm(proposed), model_factor, capped[0] * model_factor
    rows[t.LAYER_GRAD_NORM], rows[t.LAYER_WEIGHT_NORM] = layer_norms(gradient_sums[:, 0]), layer_norms(step_sums[:, 1])
    rows[t.LAYER_PROPOSED], rows[t.LAYER_FACTOR] = proposed, layer_factor
    rows[t.LAYER_CHANGE] = proposed * layer_factor * model_factor
    ratios[[slot.number for slot in active]] = ratio
    report = np.concatenate([scalars, rows.ravel(), ratios])
    return Limits(rates * layer_factor[layer] * model_factor, layer_factor[layer], report)
