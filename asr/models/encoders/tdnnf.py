"""A TDNN-F encoder (Povey et al., 2018) behind two small convolutions that lower the frame rate."""

from dataclasses import dataclass

from torch import Tensor, nn

from asr.errors import SettingError, check_fields, check_range
from asr.models.encoders.base import Encoder, EncoderSettings
from asr.models.layers import MaskedBatchNorm, frame_mask, remove_mean
from asr.models.tdnnf import Subsampler, TdnnfLayer

SHORTEST_INPUT = 7  # feature frames; outside training, a clip shorter than the convolutions' window gives no output


@dataclass(frozen=True)
class TdnnfEncoderSettings(EncoderSettings):
    """A stack of TDNN-F layers behind two convolutions. It takes raw log-mel features.

    Attributes:
        width: The number of channels of each layer, and of the encoder's output.
        channels: The number of channels of the two convolutions.
        bottleneck: The number of channels between the two factors of each layer.
        dilations: There is one TDNN-F layer for each entry, which is the distance between the frames that it reads.
        subsampling: The number of feature frames for each output frame: 2, 3 or 4.
        dropout: In training, each utterance's channels are scaled by random factors within 1 ± 2 × dropout.
        input_bins: The encoder reads only this many of the lowest mel bins, or all of them if null. Use it for
            8 kHz audio that was upsampled, whose higher bins hold only artefacts of resampling.
    """

    width: int = 256
    channels: int = 16
    bottleneck: int = 64
    dilations: tuple[int, ...] = (1, 2, 2, 3, 3)
    subsampling: int = 4
    dropout: float = 0.1
    input_bins: int | None = None

    def __post_init__(self) -> None:
        check_fields(self, "width channels bottleneck input_bins", 1)
        check_range("dropout", self.dropout, 0, 0.5)
        if self.subsampling not in (2, 3, 4):
            raise SettingError("subsampling", self.subsampling, "2, 3 or 4")
        if min(self.dilations, default=0) < 1:
            raise SettingError("dilations", list(self.dilations), "a list of one or more numbers, each at least 1")

    def build(self, input_dim: int) -> "TdnnfEncoder":
        return TdnnfEncoder(self, input_dim)


class TdnnfEncoder(Encoder):
    """The TDNN-F encoder. It subtracts each utterance's mean itself, so an export needs no CMVN.

    Args:
        settings: The sizes of the layers.
        input_dim: The number of values in each feature frame.
    """

    def __init__(self, settings: TdnnfEncoderSettings, input_dim: int) -> None:
        super().__init__(settings.width, settings.subsampling)
        self.bins = min(input_dim, settings.input_bins or input_dim)
        self.input_norm = MaskedBatchNorm(self.bins)
        self.norm = MaskedBatchNorm(self.width)
        self.subsampler = Subsampler(self.bins, settings.channels, self.width, self.subsampling)
        self.layers = nn.ModuleList(
            TdnnfLayer(self.width, settings.bottleneck, dilation, settings.dropout) for dilation in settings.dilations
        )

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, _, frames = self.forward_with_middle(features, lengths)
        return x, frames

    def forward_with_middle(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features, mask = self._centred(features[..., : self.bins], lengths)
        x = self.subsampler(self.input_norm(features, mask))
        frames = self.output_lengths(lengths)
        mask = frame_mask(frames, x)
        x = self.norm(x, mask, relu=True)
        for index, layer in enumerate(self.layers):
            if index == len(self.layers) // 2:
                middle = x
            x = layer(x, mask)
        return x, middle, frames

    def _centred(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features less their mean, with at least one frame, and their mask."""
        return remove_mean(features, lengths)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        frames = super().output_lengths(lengths)
        return frames if self.training else frames.masked_fill(lengths < SHORTEST_INPUT, 0)

    def list_blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def semi_orthogonal_weights(self) -> list[Tensor]:
        return [layer.linear.weight for layer in self.modules() if isinstance(layer, TdnnfLayer)]
