"""A stack of unidirectional LSTM layers over a padded batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops.transfer import to_device


class LayerWeights(NamedTuple):
    """As in nn.LSTM: the rows are the input, forget, candidate and output gates."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor


def lstm(x: Tensor, lengths: Tensor, layers: Sequence[LayerWeights], dropout: float = 0.0) -> Tensor:
    """(B, T, I) -> (B, T, H), from a state of zeros. The result is 0 on padding. Dropout follows every layer."""
    padding = (torch.arange(x.shape[1], device=x.device) >= to_device(lengths, x.device)[:, None])[..., None]
    x = x.masked_fill(padding, 0)
    for weights in layers:
        start = x.new_zeros(1, len(x), weights.weight_hh.shape[1])
        x = torch.lstm(x, (start, start), weights, True, 1, 0.0, torch.is_grad_enabled(), False, True)[0]
        x = F.dropout(x, dropout)
    return x.masked_fill(padding, 0)
