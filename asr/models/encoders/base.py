"""The interface between an encoder and the head of a family."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from asr.errors import UserError


class Encoder(nn.Module, ABC):
    """A network that turns a padded batch of features into a padded batch of output frames.

    Args:
        width: The number of channels in each output frame.
        subsampling: The number of feature frames for each output frame.
    """

    def __init__(self, width: int, subsampling: int) -> None:
        super().__init__()
        self.width = width
        self.subsampling = subsampling

    @abstractmethod
    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Encode a batch. Padding must not change a real frame's output, or transcripts would depend on the batch.

        Args:
            features: The features, of shape (batch, frames, input_dim). Their padding may hold any finite values.
            lengths: The number of real frames in each utterance, of shape (batch). They are on the CPU, so that
                reading them never waits for a GPU.

        Returns:
            The output, of shape (batch, output frames, width), and `self.output_lengths(lengths)`. The output's
            padding may hold any finite values.
        """

    def forward_with_middle(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Encode a batch as `forward` does, and keep a middle layer's output. Only intermediate CTC needs this.

        Returns:
            The output, a middle layer's output of the same shape, and their lengths.
        """
        raise no_middle_output(self)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        """Return the number of output frames for each number of feature frames. By default, a remainder counts."""
        return (lengths + self.subsampling - 1) // self.subsampling

    def list_blocks(self) -> list[nn.Module]:
        """Return the submodules that may be sharded, compiled or recomputed one at a time, such as the layers.

        A block must be used only by calling it, since sharded weights are whole only inside that call. No block may
        contain another. Weights outside every block are sharded together with those of the head.
        """
        return []

    def semi_orthogonal_weights(self) -> list[Tensor]:
        """Return the weight matrices that the optimizer keeps semi-orthogonal, as in Kaldi's TDNN-F."""
        return []


def no_middle_output(encoder: nn.Module) -> UserError:
    """Return the error for an encoder that is asked for a middle layer's output, and has none."""
    return UserError(
        f"loss.intermediate_weight needs the output of a middle layer, and the encoder {type(encoder).__name__} gives "
        "none. Set loss.intermediate_weight=0, or give the encoder the method `forward_with_middle` that "
        "asr.models.encoders.Encoder describes."
    )


@dataclass(frozen=True)
class EncoderSettings(ABC):
    """The `encoder` section of a run's settings. A subclass's fields are the keys of that section.

    A subclass must have `subsampling`, as a field or as a property: the data is checked against it before any
    network is built. If tensor parallelism cannot split the encoder, a class attribute `tensor_parallel_obstacle`
    names what it cannot split.
    """

    if TYPE_CHECKING:  # At run time, a property here would become the default of a subclass's field.

        @property
        def subsampling(self) -> int: ...

    @abstractmethod
    def build(self, input_dim: int) -> Encoder:
        """Return a new encoder with random weights, for features with `input_dim` values in each frame."""


def check_encoder_settings(settings: EncoderSettings) -> None:
    """Raise `UserError` unless the settings state a valid subsampling."""
    subsampling = getattr(settings, "subsampling", None)
    if not isinstance(subsampling, int) or subsampling < 1:
        raise UserError(
            f"encoder: {type(settings).__name__}.subsampling is {subsampling}. Give the class a field or a property "
            "`subsampling`, a whole number of at least 1: the feature frames for each output frame."
        )


def build_encoder(settings: EncoderSettings, input_dim: int) -> Encoder:
    """Build an encoder, and raise `UserError` if it is not what its settings describe."""
    encoder = settings.build(input_dim)
    name = type(settings).__name__
    if not isinstance(encoder, Encoder):
        raise UserError(
            f"encoder: {name}.build returned a {type(encoder).__name__}. "
            "It must return a subclass of asr.models.encoders.Encoder."
        )
    if encoder.subsampling != settings.subsampling:
        raise UserError(
            f"encoder: {name}.subsampling is {settings.subsampling}, but it built an encoder whose subsampling is "
            f"{encoder.subsampling}. Make the two equal."
        )
    return encoder
