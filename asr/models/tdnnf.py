"""A TDNN-F encoder (Povey et al., 2018) behind two small convolutions that reduce the frame rate."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.layers import MaskedBatchNorm, frame_mask, remove_mean, spliced_linear

WINDOW = 7  # input frames under one output of the convolutions; a shorter clip gives no output


class TdnnfLayer(nn.Module):
    """Both factors are nn.Linear, the only layer that tensor parallelism can split. Dilation 0 sees one frame."""

    def __init__(self, width: int, bottleneck: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.dilation, self.dropout = dilation, dropout
        self.linear = nn.Linear(3 * width if dilation else width, bottleneck, bias=False)  # kept semi-orthogonal
        self.affine = nn.Linear(bottleneck, width)
        self.norm = MaskedBatchNorm(width)

    def forward(self, x: Tensor, mask: Tensor, dropout: float | None = None) -> Tensor:
        """`x` is 0 on padding, and so is the result."""
        if dropout is None:
            dropout = self.dropout if self.training else 0.0
        bottleneck = spliced_linear(self.linear, x, self.dilation) if self.dilation else self.linear(x)
        return self.norm(self.affine(bottleneck), mask, relu=True, dropout=dropout, bypass=x)


class Subsampler(nn.Module):
    def __init__(self, bins: int, channels: int, width: int, factor: int) -> None:
        super().__init__()
        first_stride, time_stride = 2 if bins > 40 else 1, 3 if factor == 3 else 2
        self.reach = 1 + time_stride  # input frames on each side of an output
        self.first = nn.Conv2d(1, channels, 3, (time_stride, first_stride), (0, 1))
        self.second = nn.Conv2d(channels, channels, 3, (factor // time_stride, 2), (0, 1))
        self.affine = nn.Linear(channels * -(-bins // (2 * first_stride)), width)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, self.reach, self.reach))[:, None]
        x = self.first(x).contiguous(memory_format=torch.channels_last).relu()
        return self.affine(self.second(x).permute(0, 2, 3, 1).flatten(2).relu())


class TdnnfEncoder(nn.Module):
    """Raw log-mel features in: it removes each utterance's mean itself, so an export needs no CMVN.

    It reads only the lowest `bins` of the features.
    """

    def __init__(
        self,
        bins: int,
        channels: int,
        width: int,
        bottleneck: int,
        dilations: Sequence[int],
        subsampling: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.bins, self.subsampling = bins, subsampling
        self.input_norm, self.norm = MaskedBatchNorm(bins), MaskedBatchNorm(width)
        self.subsampler = Subsampler(bins, channels, width, subsampling)
        self.layers = nn.ModuleList(TdnnfLayer(width, bottleneck, dilation, dropout) for dilation in dilations)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, bins) -> (B, T', width), and the new lengths, on the device that `lengths` is on."""
        features, mask = remove_mean(features[..., : self.bins], lengths)
        x = self.subsampler(self.input_norm(features, mask))
        frames = (lengths + self.subsampling - 1) // self.subsampling
        if not self.training:
            frames = frames * (lengths >= WINDOW)
        mask = frame_mask(frames, x)
        x = self.norm(x, mask, relu=True)
        for layer in self.layers:
            x = layer(x, mask)
        return x, frames

    def semi_orthogonal_weights(self) -> list[Tensor]:
        return [layer.linear.weight for layer in self.modules() if isinstance(layer, TdnnfLayer)]
