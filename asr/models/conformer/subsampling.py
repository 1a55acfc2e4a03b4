"""The convolutions over time and frequency that lower a Conformer's frame rate."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.layers import frame_mask
from asr.models.streaming import after_past

TIME_STRIDES = {2: (2, 1), 3: (3, 1), 4: (2, 2), 8: (2, 2, 2)}  # of the stages, for each factor of subsampling


class SubsamplingStage(nn.Module):
    """A 3×3 convolution and a ReLU, which halve the number of bins.

    Args:
        inputs: The number of input channels.
        channels: The number of output channels.
        stride: The number of input frames for each output frame.
        depthwise: Whether the convolution reads each channel alone, and a 1×1 convolution then mixes them.
    """

    def __init__(self, inputs: int, channels: int, stride: int, depthwise: bool) -> None:
        super().__init__()
        self.stride = stride
        self.convolution = nn.Conv2d(inputs, channels, 3, (stride, 2), padding=1, groups=inputs if depthwise else 1)
        self.pointwise = nn.Conv2d(channels, channels, 1) if depthwise else nn.Identity()

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Transform x (B, channels, T, bins), and return it with its lengths. Its padding is 0 before and after."""
        return self._activated(self.convolution(x), lengths)

    def within(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Do what `forward` does, without padding in time. x begins with one past frame, which `lengths` omits."""
        layer = self.convolution
        return self._activated(
            F.conv2d(x, layer.weight, layer.bias, layer.stride, (0, 1), groups=layer.groups), lengths
        )

    def _activated(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self.pointwise(x.contiguous(memory_format=torch.channels_last))
        lengths = (lengths + self.stride - 1) // self.stride
        mask = frame_mask(lengths, x.transpose(1, 2))
        return (x * mask[:, None].to(x.dtype)).relu(), lengths


class ConvolutionalSubsampler(nn.Module):
    """Two or three stages of convolution, and an affine layer.

    Args:
        bins: The number of values in each input frame.
        channels: The number of channels of each stage.
        width: The number of values in each output frame.
        factor: The number of input frames for each output frame. It is a key of `TIME_STRIDES`.
        depthwise: Whether all stages but the first are depthwise, as in FastConformer (Rekesh et al., 2023).

    Attributes:
        reach: The number of input frames that an output reads on each side.
        past_shapes: The shape (1, channels, bins) of the frame that each stage keeps from one step to the next.
    """

    def __init__(self, bins: int, channels: int, width: int, factor: int, depthwise: bool) -> None:
        super().__init__()
        first_stride, *later_strides = TIME_STRIDES[factor]
        stages = [SubsamplingStage(1, channels, first_stride, depthwise=False)]
        stages += [SubsamplingStage(channels, channels, stride, depthwise) for stride in later_strides]
        self.stages = nn.ModuleList(stages)
        self.reach = sum(math.prod(TIME_STRIDES[factor][:index]) for index in range(len(stages)))
        self.past_shapes = []
        for stage in stages:
            self.past_shapes.append((1, stage.convolution.in_channels, bins))
            bins = (bins + 1) // 2
        self.affine = nn.Linear(channels * bins, width)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Map x (B, T, bins), which must be 0 on padding, to (B, ceil(T / factor), width)."""
        x = x[..., None].permute(0, 3, 1, 2)  # convolutions are faster with the channels last in memory
        for stage in self.stages:
            x, lengths = stage(x, lengths)
        return self.affine(x.transpose(1, 2).flatten(2))

    def step(self, x: Tensor, lengths: Tensor, pasts: list[Tensor], advance: int) -> tuple[Tensor, list[Tensor]]:
        """Map a chunk of `advance` frames, followed by its look-ahead, to its outputs and each stage's next past."""
        x = x[:, None]
        new_pasts = []
        for stage, past in zip(self.stages, pasts, strict=True):
            assert isinstance(stage, SubsamplingStage)
            x, past = after_past(past, x.transpose(1, 2), advance)
            x, lengths = stage.within(x.transpose(1, 2), lengths)
            new_pasts.append(past)
            advance //= stage.stride
        return self.affine(x.transpose(1, 2).flatten(2)), new_pasts
