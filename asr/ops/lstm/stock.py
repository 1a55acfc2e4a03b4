"""torch's own LSTM: cuDNN's on a GPU, and oneDNN's on a CPU. It is also the reference for the Triton kernels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops.lstm import LayerWeights
from asr.ops.transfer import to_device


def _in_one_buffer(weights: LayerWeights, dtype: torch.dtype) -> list[Tensor]:
    """Copy a layer's weights end to end, as cuDNN lays them out. It would otherwise do so itself, and warn."""
    buffer = torch.cat([weight.flatten() for weight in weights]).to(dtype)
    parts = buffer.split([weight.numel() for weight in weights])
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


def run(x: Tensor, lengths: Tensor, layers: Sequence[LayerWeights], dropout: float) -> Tensor:
    dtype = layers[0].weight_ih.dtype
    if x.is_cuda and torch.is_autocast_enabled("cuda") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    frame = torch.arange(x.shape[1], device=x.device)
    padding = (frame >= to_device(lengths, x.device)[:, None])[..., None]
    x = x.masked_fill(padding, 0).to(dtype)
    start = x.new_zeros(1, x.shape[0], layers[0].weight_hh.shape[1])  # an export would keep len(x) as a constant
    # The casts are made here because autocast would give cuDNN float16, whichever type it was asked for.
    with torch.autocast(x.device.type, enabled=False):
        for layer in layers:
            x, _, _ = torch.lstm(
                x, (start, start), _in_one_buffer(layer, dtype) if x.is_cuda else layer, has_biases=True, num_layers=1,
                dropout=0.0, train=torch.is_grad_enabled(), bidirectional=False, batch_first=True,
            )  # fmt: skip
            x = F.dropout(x, dropout)
    return x.masked_fill(padding, 0)
