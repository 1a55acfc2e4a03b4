"""The columns of the tables that describe a step to the kernels, and of the report that they fill."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Raise this with any change below. The kernels assert it, since their caches on disk do not watch this file.
LAYOUT = 1


class Group(NamedTuple):
    """The settings of one parameter group, which the kernels read as a row of float64 values."""

    lr: float = 0.0
    max_grad_value: float = math.inf
    max_grad_norm: float = math.inf
    max_change_per_layer: float = math.inf
    max_change: float = math.inf
    trust: float = 0.0  # 1: scale by LAMB's ratio
    ratio_min: float = 0.0
    ratio_max: float = math.inf
    shrink_momentum: float = 0.0  # 1: the per-layer cap also scales the first moment
    gradient_decay: float = 0.0  # weight decay that enters the gradient
    direction_decay: float = 0.0  # weight decay that enters the direction
    beta1: float = 0.0  # SGD: momentum
    beta2: float = 0.0
    eps: float = 0.0
    bias_correction: float = 0.0
    after_update: float = 0.0
    dampening: float = 0.0
    nesterov: float = 0.0
    saturation: float = math.inf  # the largest element of a clipped gradient that the float32 moments can take


(
    LR, MAX_GRAD_VALUE, MAX_GRAD_NORM, MAX_CHANGE_PER_LAYER, MAX_CHANGE, TRUST, RATIO_MIN, RATIO_MAX, SHRINK_MOMENTUM,
    GRADIENT_DECAY, DIRECTION_DECAY, BETA1, BETA2, EPS, BIAS_CORRECTION, AFTER_UPDATE, DAMPENING, NESTEROV,
    SATURATION,
) = range(len(Group._fields))  # fmt: skip

# One tensor that has a gradient: an int64 row of addresses, then of its place in the optimizer.
WEIGHT, GRADIENT, FIRST_MOMENT, SECOND_MOMENT, STEP, SIZE, GROUP, SLOT = range(8)
TENSOR_COLUMNS = 8

# The report is one vector: these scalars, then these rows with a value for each layer, then all trust ratios.
GRAD_NORM, CLIP_FACTOR, CLAMPED, PROPOSED, MODEL_FACTOR, CHANGE, SKIPPED, CONSTRAINT = range(8)
SCALARS = 8
LAYER_GRAD_NORM, LAYER_WEIGHT_NORM, LAYER_PROPOSED, LAYER_FACTOR, LAYER_CHANGE = range(5)
LAYER_ROWS = 5


def split_into_blocks(sizes: list[int], block: int) -> NDArray:
    """Split tensors of these sizes into blocks, and return a row for each: its tensor and its first element."""
    pairs = [(tensor, start) for tensor, size in enumerate(sizes) for start in range(0, size, block)]
    return np.array(pairs, dtype=np.int64).reshape(-1, 2)
