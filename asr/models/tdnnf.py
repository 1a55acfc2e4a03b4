"""The layers of a TDNN-F (Povey et al., 2018), shared by the TDNN-F encoder and by Kaldi's chain model."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.layers import MaskedBatchNorm, masked_linear, spliced_linear


class TdnnfLayer(nn.Module):
    """A factorised layer: a bottleneck over three frames, an affine layer, ReLU, batch norm, dropout and a bypass.

    Both factors are `nn.Linear`, the only layer that tensor parallelism can split.

    Args:
        width: The number of channels of the input and of the output.
        bottleneck: The number of channels between the two factors.
        dilation: The distance between the three frames that the layer reads. With 0, it reads one frame.
        dropout: The strength of Kaldi's dropout; see `MaskedBatchNorm`.

    Attributes:
        ahead: The last of the three frames lies this far after the output's own. A streaming encoder lowers it.
    """

    def __init__(self, width: int, bottleneck: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.dilation = dilation
        self.ahead = dilation
        self.dropout = dropout
        self.linear = nn.Linear(3 * width if dilation else width, bottleneck, bias=False)  # kept semi-orthogonal
        self.affine = nn.Linear(bottleneck, width)
        self.norm = MaskedBatchNorm(width)

    @property
    def behind(self) -> int:
        """How far the first of the three frames lies before the output's own."""
        return 2 * self.dilation - self.ahead

    def forward(self, x: Tensor, mask: Tensor, dropout: float | None = None) -> Tensor:
        """Transform x (B, T, width), which must be 0 on padding. A given `dropout` replaces the layer's own."""
        if dropout is None:
            dropout = self.dropout if self.training else 0.0
        wide = masked_linear(self.affine, self._bottleneck(x, mask), mask)
        return self.norm(wide, mask, relu=True, dropout=dropout, bypass=x)

    def _bottleneck(self, x: Tensor, mask: Tensor) -> Tensor:
        if not self.dilation:
            return masked_linear(self.linear, x, mask)
        delay = self.dilation - self.ahead
        if not delay:
            return spliced_linear(self.linear, x, self.dilation, mask)
        return spliced_linear(self.linear, F.pad(x, (0, 0, delay, 0)), self.dilation)[:, :-delay].contiguous()

    def within(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return the outputs for the frames of x but the first `behind` and the last `ahead`, without dropout.

        `mask` begins at the first of those outputs, and may be longer than they are.
        """
        step = self.dilation
        spliced = torch.cat([x[:, : -2 * step], x[:, step:-step], x[:, 2 * step :]], 2)
        frames = spliced.shape[1]
        own = x[:, self.behind : self.behind + frames]
        return self.norm(self.affine(self.linear(spliced)), mask[:, :frames], relu=True, bypass=own)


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
        return self.within(F.pad(x, (0, 0, self.reach, self.reach)))

    def within(self, x: Tensor) -> Tensor:
        """Return the outputs for which x holds all frames: the first is centred on its frame number `reach`."""
        x = x[..., None].permute(0, 3, 1, 2)  # with the one channel last in memory, a CPU convolves a third faster
        x = self.first(x).contiguous(memory_format=torch.channels_last).relu()
        x = self.second(x).permute(0, 2, 3, 1).flatten(2).relu()
        return self.affine(x)
