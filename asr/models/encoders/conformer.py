"""The Conformer encoder (Gulati et al., 2020). Its settings also give NVIDIA's FastConformer."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from asr.errors import SettingError, check_choice, check_fields
from asr.models.conformer.attention import RotaryAttention, TransformerXlAttention
from asr.models.conformer.block import ConformerBlock, Convolution, FeedForward
from asr.models.conformer.dropout import Dropout
from asr.models.conformer.subsampling import TIME_STRIDES, ConvolutionalSubsampler
from asr.models.encoders.base import Encoder, EncoderSettings
from asr.models.layers import MaskedBatchNorm, frame_mask, remove_mean

_ATTENTIONS = {"rotary": RotaryAttention, "transformer_xl": TransformerXlAttention}
_LEAST_DEVIATION = 1e-5  # NeMo adds this to each bin's standard deviation


@dataclass(frozen=True)
class ConformerEncoderSettings(EncoderSettings):
    """A stack of Conformer blocks behind convolutions that lower the frame rate.

    Attributes:
        width: The number of channels of each block, and of the encoder's output.
        layers: The number of blocks.
        heads: The number of attention heads. Each gets an even number of the channels.
        feed_forward: The number of hidden channels of each feed-forward module.
        kernel: The number of frames that each block's depthwise convolution reads. It is odd.
        positions: How attention learns the distance between two frames. `rotary` is the faster. `transformer_xl` is
            what the first Conformer, ESPnet and Parakeet have.
        attention_reach: In each block, a frame attends to this many output frames on each side, or to all if null.
        subsampling: The number of feature frames for each output frame: 2, 3, 4 or 8.
        channels: The number of channels of the convolutions that lower the frame rate.
        depthwise_subsampling: Whether all but the first of those convolutions are depthwise, as in FastConformer.
        normalise: What is done to each bin of the features. `mean` subtracts the utterance's mean and applies batch
            norm. `mean_and_variance` gives it a mean of 0 and a variance of 1 in each utterance, as for Parakeet.
            `none` is for features that are normalised already.
        scale_input: Whether the first block's input is multiplied by the root of `width`.
        bias: Whether the layers of the attention and feed-forward modules have biases.
        convolution_bias: Whether the layers of the convolution modules have biases.
        dropout: The probability of dropout on the first block's input, and on the output of each module.
        feed_forward_dropout: The probability of dropout on the hidden channels of the feed-forward modules.
        attention_dropout: The probability of dropout on the attention weights. A CPU has no fused attention with it.
        input_bins: The encoder reads only this many of the lowest mel bins, or all of them if null. Use it for
            8 kHz audio that was upsampled, whose higher bins hold only artefacts of resampling.
    """

    width: int = 128
    layers: int = 8
    heads: int = 2
    feed_forward: int = 384
    kernel: int = 15
    positions: str = "rotary"
    attention_reach: int | None = 32
    subsampling: int = 4
    channels: int = 16
    depthwise_subsampling: bool = False
    normalise: str = "mean"
    scale_input: bool = True
    bias: bool = False
    convolution_bias: bool = False
    dropout: float = 0.1
    feed_forward_dropout: float = 0.0
    attention_dropout: float = 0.0
    input_bins: int | None = None

    normalisations: ClassVar[tuple[str, ...]] = ("mean", "mean_and_variance", "none")
    causal: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_fields(self, "width layers heads feed_forward kernel attention_reach channels input_bins", 1)
        check_fields(self, "dropout feed_forward_dropout attention_dropout", 0, 1, below=True)
        check_choice("positions", self.positions, *_ATTENTIONS)
        check_choice("normalise", self.normalise, *self.normalisations)
        if self.subsampling not in TIME_STRIDES:
            raise SettingError("subsampling", self.subsampling, "2, 3, 4 or 8")
        if self.kernel % 2 == 0:
            raise SettingError("kernel", self.kernel, "an odd number")
        if self.width % (2 * self.heads):
            raise SettingError("width", self.width, f"a multiple of {2 * self.heads}, twice the number of heads")

    def build(self, input_dim: int) -> "ConformerEncoder":
        return ConformerEncoder(self, input_dim)


def _new_block(settings: ConformerEncoderSettings) -> ConformerBlock:
    width = settings.width
    attention = _ATTENTIONS[settings.positions]
    return ConformerBlock(
        width,
        FeedForward(width, settings.feed_forward, settings.feed_forward_dropout, settings.bias),
        attention(width, settings.heads, settings.attention_reach, settings.attention_dropout, settings.bias),
        Convolution(width, settings.kernel, settings.convolution_bias, settings.causal),
        FeedForward(width, settings.feed_forward, settings.feed_forward_dropout, settings.bias),
        settings.dropout,
    )


class ConformerEncoder(Encoder):
    """The Conformer encoder. It normalises the features itself, so an export needs no CMVN.

    Args:
        settings: The sizes of the layers.
        input_dim: The number of values in each feature frame.
    """

    def __init__(self, settings: ConformerEncoderSettings, input_dim: int) -> None:
        super().__init__(settings.width, settings.subsampling)
        self.bins = min(input_dim, settings.input_bins or input_dim)
        self.normalise = settings.normalise
        self.input_norm = MaskedBatchNorm(self.bins) if settings.normalise == "mean" else None
        self.input_scale = math.sqrt(self.width) if settings.scale_input else 1.0
        self.subsampler = ConvolutionalSubsampler(
            self.bins, settings.channels, self.width, self.subsampling, settings.depthwise_subsampling
        )
        self.dropout = Dropout(settings.dropout)
        self.layers = nn.ModuleList(_new_block(settings) for _ in range(settings.layers))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        output, _, frames = self.forward_with_middle(features, lengths)
        return output, frames

    def forward_to(self, features: Tensor, lengths: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """Return the input of the block of this number, and its lengths. `forward_from` goes on from there."""
        frames = self.output_lengths(lengths)
        return self._through(self.layers[:block], self._subsampled(features, lengths), frames), frames

    def forward_from(self, x: Tensor, frames: Tensor, block: int) -> Tensor:
        """Return the encoder's output, given the input of the block of this number."""
        return self._through(self.layers[block:], x, frames)

    def _through(self, layers: nn.ModuleList, x: Tensor, frames: Tensor) -> Tensor:
        mask = frame_mask(frames, x)
        positions = self._positions(x)
        chunk = self._next_chunk()
        for layer in layers:
            x = layer(x, mask, positions, chunk)
        return x

    def _subsampled(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return the first block's input."""
        x = self._normalised(features[..., : self.bins], lengths)
        # What passes from block to block is never bf16, in which a CPU's layer norm sums its gradients badly.
        x = self.subsampler(x, lengths).to(features.dtype)
        return self.dropout(x * self.input_scale)

    def forward_with_middle(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self._subsampled(features, lengths)
        frames = self.output_lengths(lengths)
        mask = frame_mask(frames, x)
        positions = self._positions(x)
        chunk = self._next_chunk()
        middle = x
        for number, layer in enumerate(self.layers, 1):
            x = layer(x, mask, positions, chunk)
            if number == len(self.layers) // 2:
                middle = x
        return x, middle, frames

    def _next_chunk(self) -> int:
        """Return the number of frames in each chunk of the next batch's attention, or 0 if it has no chunks."""
        return 0

    def _centred(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features less their mean, and their mask."""
        return remove_mean(features, lengths)

    def _positions(self, x: Tensor) -> Tensor:
        """Return the table of positions that all blocks share."""
        first_block = self.layers[0]
        assert isinstance(first_block, ConformerBlock)
        return first_block.attention.positions(x)

    def _normalised(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return the normalised features, with at least one frame, and with 0 on padding."""
        if features.shape[1] == 0:
            features = F.pad(features, (0, 0, 0, 1))
        features = features.masked_fill(frame_mask(lengths, features) == 0, 0)
        if self.normalise == "none":
            return features
        centred, mask = self._centred(features, lengths)
        if self.input_norm is not None:
            return self.input_norm(centred, mask)
        centred = centred * mask
        variance = centred.square().sum(1, keepdim=True) / (mask.sum(1, keepdim=True) - 1).clamp(min=1)
        return centred / (variance.sqrt() + _LEAST_DEVIATION)

    def list_blocks(self) -> list[nn.Module]:
        return list(self.layers)
