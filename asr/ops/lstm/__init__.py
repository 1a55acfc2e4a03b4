"""A stack of unidirectional LSTM layers over a padded batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asr.errors import check_range
from asr.ops import kernels
from asr.ops._checks import check_lengths


class LayerWeights(NamedTuple):
    """One layer's weights, as nn.LSTM has them: the rows are the input, forget, candidate and output gates."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor


def lstm(x: Tensor, lengths: Tensor, layers: Sequence[LayerWeights], dropout: float = 0.0) -> Tensor:
    """Map x (B, T, I) to (B, T, H), from a state of zeros. The result is 0 on padding. Dropout follows every layer.

    `lengths` (B) stays on the CPU, so that a GPU skips the padding and is never waited for.
    """
    _check_shapes(x, layers)
    check_range("dropout", dropout, 0, 1, below=True)
    if lengths.device.type != "cpu":
        raise ValueError(f"lengths must be on the CPU; got them on {lengths.device}")
    batch, frames, inputs = x.shape
    width = layers[0].weight_hh.shape[1]
    lengths = check_lengths("lengths", lengths, batch, 0, frames).values
    if not lengths.any():
        return x.new_zeros(batch, frames, width)
    sizes = dict(batch=batch, frames=frames, inputs=inputs, width=width, layers=len(layers), dropout=dropout)
    body = kernels.body("lstm", __name__, x.device, **sizes)
    with torch.cuda.device_of(x):
        return body.run(x, lengths, layers, dropout)


def _check_shapes(x: Tensor, layers: Sequence[LayerWeights]) -> None:
    if x.dim() != 3 or not layers:
        raise ValueError(f"expected x (B, T, I) and at least one layer; got x {tuple(x.shape)} and {len(layers)}")
    width = layers[0].weight_hh.shape[-1]
    for index, weights in enumerate(layers):
        inputs = x.shape[2] if index == 0 else width
        expected = [(4 * width, inputs), (4 * width, width), (4 * width,), (4 * width,)]
        given = [tuple(weight.shape) for weight in weights]
        if given != expected:
            raise ValueError(f"the weights of layer {index} must have the shapes {expected}; got {given}")
