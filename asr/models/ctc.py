"""The CTC model, which is one affine layer over an encoder, and what it shares with a transducer's CTC head."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from asr.errors import check_range
from asr.models.encoders.base import Encoder, EncoderSettings, build_encoder, check_encoder_settings
from asr.text.units import BLANK


class CtcLogits(NamedTuple):
    """The scores (B, T, classes) that a CTC head gives the encoder's last layer and, if asked, its middle layer."""

    last: Tensor
    middle: Tensor | None = None

    @classmethod
    def of_both(cls, head: nn.Module, last: Tensor, middle: Tensor) -> "CtcLogits":
        """Apply one head to the outputs of both layers."""
        return cls(*head(torch.cat([last, middle])).chunk(2))


def favour_blank(output: nn.Linear, probability: float) -> None:
    """Set the bias of a new output layer so that blank has about this probability."""
    odds = probability / (1 - probability)
    nn.init.constant_(output.bias[BLANK], math.log(odds * (output.out_features - 1)))


class CtcModel(nn.Module):
    """An encoder, and a layer that scores every token in each of its output frames.

    Args:
        encoder: Any encoder.
        classes: The number of tokens, blank included.
    """

    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.ctc_output = nn.Linear(encoder.width, classes)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits (B, T', classes) and their lengths."""
        x, frames = self.encoder(features, lengths)
        return self.ctc_output(x), frames

    def forward_with_middle(self, features: Tensor, lengths: Tensor) -> tuple[CtcLogits, Tensor]:
        """Return the logits of the encoder's last and middle layers, and their lengths."""
        x, middle, frames = self.encoder.forward_with_middle(features, lengths)
        return CtcLogits.of_both(self.ctc_output, x, middle), frames

    def output_lengths(self, lengths: Tensor) -> Tensor:
        """Return the number of output frames for each number of feature frames."""
        return self.encoder.output_lengths(lengths)

    def list_blocks(self) -> list[nn.Module]:
        """Return the submodules that may be sharded, compiled or recomputed one at a time."""
        return self.encoder.list_blocks()

    def semi_orthogonal_weights(self) -> list[Tensor]:
        """Return the weight matrices that the optimizer keeps semi-orthogonal."""
        return self.encoder.semi_orthogonal_weights()


@dataclass(frozen=True)
class CtcHead:
    """One affine layer over any encoder, which scores blank and every token in each frame.

    Attributes:
        blank_prior: The probability of blank before training. If null, all tokens start out about equally likely,
            and CTC can then settle on emitting at the utterance's edges.
        encoder: The run's `encoder` section supplies this.
    """

    blank_prior: float | None = 0.9
    encoder: EncoderSettings = field(kw_only=True)

    family: ClassVar[str] = "ctc"

    def __post_init__(self) -> None:
        check_range("blank_prior", self.blank_prior, 0, 1, above=True, below=True)
        check_encoder_settings(self.encoder)

    @property
    def subsampling(self) -> int:
        """The number of feature frames for each output frame."""
        return self.encoder.subsampling

    def build(self, bins: int, classes: int, second_head_classes: int = 0) -> CtcModel:
        """Return a new model for features of `bins` values. It never has a second head."""
        model = CtcModel(build_encoder(self.encoder, bins), classes)
        if self.blank_prior:
            favour_blank(model.ctc_output, self.blank_prior)
        return model
