"""The caps and the report of a step in numba. As many small torch ops, they would take a tenth of a step of SGD.

Its twin in plain torch is asr.optim._limits.
"""

import numpy as np
from numpy.typing import NDArray

from asr.ops.update import tables as t
from asr.ops.update.cpu import _exact

assert t.LAYOUT == 1
STEP_SIZE, MOMENTUM_FACTOR = range(2)


@_exact
def _factor(size: float, bound: float) -> float:
    """Return what `size` must be multiplied by to stay within `bound`."""
    return bound / size if size > bound else 1.0


@_exact
def limit(
    tensors: NDArray, layer_of: NDArray, layers: int, groups: NDArray, gradient_sums: NDArray, step_sums: NDArray,
    report: NDArray,
) -> NDArray:  # fmt: skip
    """Return each tensor's step size and the factor of its momentum, and write the caps' figures into `report`.

    `layer_of` holds each tensor's layer. A row of `gradient_sums` starts with the sum of squares of its gradient, and
    one of `step_sums` holds those of its direction and of its weights.
    """
    rows = np.zeros((t.LAYER_ROWS, layers))
    caps = np.full(layers, np.inf)
    factors = np.ones((len(tensors), 2))
    ratios = report[t.SCALARS + t.LAYER_ROWS * layers :]
    for row in range(len(tensors)):
        group = groups[tensors[row, t.GROUP]]
        layer = layer_of[row]
        direction_norm = np.sqrt(step_sums[row, 0])
        weight_norm = np.sqrt(step_sums[row, 1])
        ratio = 1.0
        if group[t.TRUST] and direction_norm > 0 and weight_norm > 0:
            ratio = min(max(weight_norm / direction_norm, group[t.RATIO_MIN]), group[t.RATIO_MAX])
        ratios[tensors[row, t.SLOT]] = ratio
        factors[row, STEP_SIZE] = group[t.LR] * ratio
        rows[t.LAYER_GRAD_NORM, layer] += gradient_sums[row, 0]
        rows[t.LAYER_WEIGHT_NORM, layer] += step_sums[row, 1]
        rows[t.LAYER_PROPOSED, layer] += (factors[row, STEP_SIZE] * direction_norm) ** 2
        caps[layer] = min(caps[layer], group[t.MAX_CHANGE_PER_LAYER])

    proposed_squares = 0.0
    capped_squares = 0.0
    for layer in range(layers):
        for figure in t.LAYER_GRAD_NORM, t.LAYER_WEIGHT_NORM, t.LAYER_PROPOSED:
            rows[figure, layer] = np.sqrt(rows[figure, layer])
        proposed = rows[t.LAYER_PROPOSED, layer]
        rows[t.LAYER_FACTOR, layer] = _factor(proposed, caps[layer])
        proposed_squares += proposed**2
        capped_squares += (proposed * rows[t.LAYER_FACTOR, layer]) ** 2
    model_factor = _factor(np.sqrt(capped_squares), groups[0, t.MAX_CHANGE])

    report[t.PROPOSED] = np.sqrt(proposed_squares)
    report[t.MODEL_FACTOR] = model_factor
    report[t.CHANGE] = np.sqrt(capped_squares) * model_factor
    for layer in range(layers):
        rows[t.LAYER_CHANGE, layer] = rows[t.LAYER_PROPOSED, layer] * rows[t.LAYER_FACTOR, layer] * model_factor
        for figure in range(t.LAYER_ROWS):
            report[t.SCALARS + figure * layers + layer] = rows[figure, layer]
    for row in range(len(tensors)):
        layer_factor = rows[t.LAYER_FACTOR, layer_of[row]]
        factors[row, STEP_SIZE] = factors[row, STEP_SIZE] * layer_factor * model_factor
        if groups[tensors[row, t.GROUP], t.SHRINK_MOMENTUM]:
            factors[row, MOMENTUM_FACTOR] = layer_factor
    return factors
