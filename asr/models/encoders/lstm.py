"""The encoder of MLPerf's RNN-T: two stacks of unidirectional LSTMs, with a lower frame rate in the second."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.errors import check_fields, check_range
from asr.models.encoders.base import Encoder, EncoderSettings
from asr.models.layers import MaskedBatchNorm, frame_mask, remove_mean
from asr.ops.lstm import LayerWeights, lstm


@dataclass(frozen=True)
class LstmEncoderSettings(EncoderSettings):
    """Two stacks of unidirectional LSTMs. The subsampling is `stacking` times `reduction`.

    Attributes:
        stacking: This many feature frames are joined into one input of the lower stack.
        width: The number of units in each layer, and the width of the encoder's output.
        lower_layers: The number of layers in the lower stack.
        reduction: This many output frames of the lower stack are joined into one input of the upper stack.
        upper_layers: The number of layers in the upper stack.
        dropout: The probability of dropout after each layer.
        init_scale: The initial weights and biases are multiplied by this.
        normalise: Whether the encoder subtracts each utterance's mean and applies batch norm to the features. Only
            features that are already normalised, such as MLPerf's, can do without.
    """

    stacking: int = 2
    width: int = 256
    lower_layers: int = 1
    reduction: int = 2
    upper_layers: int = 2
    dropout: float = 0.1
    init_scale: float = 1.0
    normalise: bool = True

    tensor_parallel_obstacle: ClassVar[str] = "an LSTM, whose ranks would have to meet at every frame"

    def __post_init__(self) -> None:
        check_fields(self, "stacking width lower_layers reduction upper_layers", 1)
        check_range("dropout", self.dropout, 0, 1, below=True)
        check_range("init_scale", self.init_scale, 0, above=True)

    @property
    def subsampling(self) -> int:
        return self.stacking * self.reduction

    def build(self, input_dim: int) -> "LstmEncoder":
        return LstmEncoder(self, input_dim)


class LstmStack(nn.Module):
    """Unidirectional LSTM layers, with dropout after every layer, the last one included.

    Args:
        inputs: The number of values in each input frame.
        width: The number of units in each layer.
        layers: The number of layers.
        dropout: The probability of dropout.
        init_scale: The initial weights and biases are multiplied by this.
    """

    def __init__(self, inputs: int, width: int, layers: int, dropout: float, init_scale: float) -> None:
        super().__init__()
        self.width = width
        self.dropout = dropout
        cells = [nn.LSTMCell(width if layer else inputs, width) for layer in range(layers)]
        self.cells = nn.ModuleList(cells)
        forget_gate = slice(width, 2 * width)
        with torch.no_grad():
            for cell in cells:
                cell.bias_ih[forget_gate] = 1
                cell.bias_hh[forget_gate] = 0
            for param in self.parameters():
                param.mul_(init_scale)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Map x (B, T, inputs) to the last layer's output (B, T, width), which is 0 on padding."""
        layers = [LayerWeights(*(getattr(cell, name) for name in LayerWeights._fields)) for cell in self.cells]
        return lstm(x, lengths, layers, self.dropout if self.training else 0.0)

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the state after one more input x (B, inputs), without dropout.

        The state has the shape (B, layers, 2, width), and holds each layer's output and its memory cell.
        """
        parts = []
        for cell, before in zip(self.cells, state.unbind(1), strict=True):
            x, memory = cell(x, before.unbind(1))
            parts += [x, memory]
        return torch.stack(parts, 1).view_as(state)


def join_frames(x: Tensor, lengths: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Concatenate every `count` frames of x into one, and return the result with its lengths.

    Zeros complete an utterance's last frame, so x must be 0 on padding.
    """
    batch, frames, width = x.shape
    joined = max(1, (frames + count - 1) // count)
    if joined * count > frames or torch.jit.is_tracing():  # a traced graph must take every length
        x = F.pad(x, (0, 0, 0, joined * count - frames))
    return x.reshape(batch, joined, count * width), (lengths + count - 1) // count


class LstmEncoder(Encoder):
    """The LSTM encoder.

    Args:
        settings: The sizes of the layers.
        input_dim: The number of values in each feature frame.
    """

    def __init__(self, settings: LstmEncoderSettings, input_dim: int) -> None:
        super().__init__(settings.width, settings.subsampling)
        self.stacking = settings.stacking
        self.reduction = settings.reduction
        self.input_norm = MaskedBatchNorm(input_dim) if settings.normalise else None
        self.lower = LstmStack(
            self.stacking * input_dim, self.width, settings.lower_layers, settings.dropout, settings.init_scale
        )
        self.upper = LstmStack(
            self.reduction * self.width, self.width, settings.upper_layers, settings.dropout, settings.init_scale
        )

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, frames = self._input_of_upper(features, lengths)
        return self.upper(x, frames), frames

    def forward_with_middle(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The middle output is the lower stack's, averaged over the frames that are joined into one."""
        x, frames = self._input_of_upper(features, lengths)
        middle = x.unflatten(2, (self.reduction, self.width)).mean(2)
        return self.upper(x, frames), middle, frames

    def _input_of_upper(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if self.input_norm is None:
            features = features.masked_fill(frame_mask(lengths, features) == 0, 0)
        else:
            features = self.input_norm(*remove_mean(features, lengths))
        x, lengths = join_frames(features, lengths, self.stacking)
        return join_frames(self.lower(x, lengths), lengths, self.reduction)

    def list_blocks(self) -> list[nn.Module]:
        return [self.lower, self.upper]
