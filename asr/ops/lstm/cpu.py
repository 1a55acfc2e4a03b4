"""torch's LSTM, which is also the reference for the GPU kernels. It computes in the weights' type."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops.lstm import LayerWeights


def run(x: Tensor, lengths: Tensor, layers: Sequence[LayerWeights], dropout: float) -> Tensor:
    padding = (torch.arange(x.shape[1]) >= lengths[:, None])[..., None]
    x = x.masked_fill(padding, 0).to(layers[0].weight_ih.dtype)
    start = x.new_zeros(1, len(x), layers[0].weight_hh.shape[1])
    with torch.autocast("cpu", enabled=False):
        for weights in layers:
            x = torch.lstm(x, (start, start), weights, True, 1, 0.0, torch.is_grad_enabled(), False, True)[0]
            x = F.dropout(x, dropout)
    return x.masked_fill(padding, 0)
