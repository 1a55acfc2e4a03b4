"""A TDNN-F encoder (Povey et al., 2018) behind two small convolutions that reduce the frame rate."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.layers import MaskedBatchNorm, frame_mask, splice

WINDOW = 7  # input frames under one output of the convolutions; a shorter clip gives no output
_BYPASS = 0.66


class TdnnfLayer(nn.Module):
    """Both factors are nn.Linear, the only layer that torch's tensor parallelism can split."""

    def __init__(self, width: int, bottleneck: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.dilation, self.dropout = dilation, dropout
        self.linear = nn.Linear(3 * width, bottleneck, bias=False)  # kept semi-orthogonal
        self.affine = nn.Linear(bottleneck, width)
        self.norm = MaskedBatchNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """`x` is 0 on padding, and so is the result."""
        y = self.norm(self.affine(self.linear(splice(x, self.dilation))).relu(), mask)
        if self.training and self.dropout:  # Kaldi's dropout: a factor for each channel, constant in time
            y = y * y.new_empty(len(y), 1, y.shape[2]).uniform_(1 - 2 * self.dropout, 1 + 2 * self.dropout)
        return torch.addcmul(_BYPASS * x, y, mask)


class Subsampler(nn.Module):
    def __init__(self, bins: int, channels: int, width: int, factor: int) -> None:
        super().__init__()
        first_stride = 2 if bins > 40 else 1
        self.first = nn.Conv2d(1, channels, 3, (2, first_stride), (0, 1))
        self.second = nn.Conv2d(channels, channels, 3, (factor // 2, 2), (0, 1))
        self.affine = nn.Linear(channels * -(-bins // (2 * first_stride)), width)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, WINDOW // 2, WINDOW // 2))[:, None]
        x = self.first(x).contiguous(memory_format=torch.channels_last).relu()
        return self.affine(self.second(x).permute(0, 2, 3, 1).flatten(2).relu())


class TdnnfEncoder(nn.Module):
    """Raw log-mel features in: it removes each utterance's mean itself, so an export needs no CMVN."""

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
        self.subsampling = subsampling
        self.input_norm, self.norm = MaskedBatchNorm(bins), MaskedBatchNorm(width)
        self.subsampler = Subsampler(bins, channels, width, subsampling)
        self.layers = nn.ModuleList(TdnnfLayer(width, bottleneck, dilation, dropout) for dilation in dilations)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, bins) -> (B, T', width), and the new lengths, on the device that `lengths` is on."""
        if features.shape[1] == 0:
            features = F.pad(features, (0, 0, 0, 1))
        mask = frame_mask(lengths, features)
        mean = (features * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        x = self.subsampler(self.input_norm(features - mean, mask) * mask)
        frames = (lengths + self.subsampling - 1) // self.subsampling
        if not self.training:
            frames = frames * (lengths >= WINDOW)
        mask = frame_mask(frames, x)
        x = self.norm(x.relu(), mask) * mask
        for layer in self.layers:
            x = layer(x, mask)
        return x, frames

    def semi_orthogonal_weights(self) -> list[Tensor]:
        return [layer.linear.weight for layer in self.modules() if isinstance(layer, TdnnfLayer)]
