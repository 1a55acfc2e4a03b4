"""The layers of a TDNN-F (Povey et al., 2018), shared by the TDNN-F encoder and by Kaldi's chain model."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.layers import MaskedBatchNorm, spliced_linear


class TdnnfLayer(nn.Module):
    """A factorised layer: a bottleneck over three frames, an affine layer, ReLU, batch norm, dropout and a bypass.

    Both factors are `nn.Linear`, the only layer that tensor parallelism can split.

    Args:
        width: The number of channels of the input and of the output.
        bottleneck: The number of channels between the two factors.
        dilation: The distance between the three frames that the layer reads. With 0, it reads one frame.
        dropout: The strength of Kaldi's dropout; see `MaskedBatchNorm`.
    """

    def __init__(self, width: int, bottleneck: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.dilation = dilation
        self.dropout = dropout
        self.linear = nn.Linear(3 * width if dilation else width, bottleneck, bias=False)  # kept semi-orthogonal
        self.affine = nn.Linear(bottleneck, width)
        self.norm = MaskedBatchNorm(width)

    def forward(self, x: Tensor, mask: Tensor, dropout: float | None = None) -> Tensor:
        """Transform x (B, T, width), which must be 0 on padding. A given `dropout` replaces the layer's own."""
        if dropout is None:
            dropout = self.dropout if self.training else 0.0
        bottleneck = spliced_linear(self.linear, x, self.dilation) if self.dilation else self.linear(x)
        return self.norm(self.affine(bottleneck), mask, relu=True, dropout=dropout, bypass=x)


class Subsampler(nn.Module):
    """Two 3×3 convolutions over time and frequency that lower the frame rate, followed by an affine layer.

    Args:
        bins: The number of values in each input frame.
        channels: The number of channels of both convolutions.
        width: The number of values in each output frame.
        factor: The number of input frames for each output frame: 2, 3 or 4.
    """

    def __init__(self, bins: int, channels: int, width: int, factor: int) -> None:
        super().__init__()
        frequency_stride = 2 if bins > 40 else 1
        time_stride = 3 if factor == 3 else 2
        self.reach = 1 + time_stride  # the input frames that an output reads on each side
        self.first = nn.Conv2d(1, channels, 3, (time_stride, frequency_stride), (0, 1))
        self.second = nn.Conv2d(channels, channels, 3, (factor // time_stride, 2), (0, 1))
        self.affine = nn.Linear(channels * math.ceil(bins / (2 * frequency_stride)), width)

    def forward(self, x: Tensor) -> Tensor:
        """Map x (B, T, bins) to (B, ceil(T / factor), width)."""
        x = F.pad(x, (0, 0, self.reach, self.reach))
        x = x[..., None].permute(0, 3, 1, 2)  # with the one channel last in memory, a CPU convolves a third faster
        x = self.first(x).contiguous(memory_format=torch.channels_last).relu()
        x = self.second(x).permute(0, 2, 3, 1).flatten(2).relu()
        return self.affine(x)
