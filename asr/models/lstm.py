"""MLPerf's RNN-T: unidirectional LSTMs in the encoder and in the predictor."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.errors import check_fields, check_range
from asr.models.layers import frame_mask
from asr.models.transducer import Joint, Predictor, Transducer
from asr.ops.lstm import LayerWeights, lstm
from asr.text.units import BLANK


class LstmStack(nn.Module):
    """Dropout follows every layer, the last one too."""

    def __init__(self, inputs: int, width: int, layers: int, dropout: float, init_scale: float) -> None:
        super().__init__()
        self.width, self.dropout = width, dropout
        cells = [nn.LSTMCell(width if layer else inputs, width) for layer in range(layers)]
        self.cells = nn.ModuleList(cells)
        with torch.no_grad():
            for cell in cells:
                cell.bias_ih[width : 2 * width], cell.bias_hh[width : 2 * width] = 1, 0  # the forget gate
            for param in self.parameters():
                param.mul_(init_scale)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, inputs) -> (B, T, width), which is 0 on padding."""
        layers = [LayerWeights(*(getattr(cell, name) for name in LayerWeights._fields)) for cell in self.cells]
        return lstm(x, lengths, layers, self.dropout * self.training)

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        """The state (B, layers, 2, width), each layer's output and memory, after one more input. No dropout."""
        parts = []
        for cell, before in zip(self.cells, state.unbind(1), strict=True):
            x, memory = cell(x, before.unbind(1))
            parts += [x, memory]
        return torch.stack(parts, 1).view_as(state)


def join_frames(x: Tensor, lengths: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each `count` frames side by side as one. Zeros complete the last; `x` must be 0 on padding."""
    batch, frames, width = x.shape
    joined = max(1, -(-frames // count))
    if joined * count > frames:
        x = F.pad(x, (0, 0, 0, joined * count - frames))
    return x.reshape(batch, joined, count * width), (lengths + count - 1) // count


class LstmEncoder(nn.Module):
    """Takes features that are already normalised."""

    def __init__(self, lower: LstmStack, upper: LstmStack, stacking: int, reduction: int) -> None:
        super().__init__()
        self.lower, self.upper, self.stacking, self.reduction = lower, upper, stacking, reduction

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        features = features.masked_fill(frame_mask(lengths, features) == 0, 0)
        x, lengths = join_frames(features, lengths, self.stacking)
        x, lengths = join_frames(self.lower(x, lengths), lengths, self.reduction)
        return self.upper(x, lengths), lengths


class LstmPredictor(Predictor):
    def __init__(self, classes: int, stack: LstmStack, joint_width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes - 1, stack.width)  # token k has row k - 1: blank has none
        self.stack, self.affine = stack, nn.Linear(stack.width, joint_width)

    def _embed(self, tokens: Tensor) -> Tensor:
        """Blank, which starts every transcript, is the zero vector."""
        return self.embedding((tokens - 1).clamp(min=0)) * (tokens > BLANK)[..., None]

    def contexts(self, tokens: Tensor) -> Tensor:
        return F.pad(tokens, (1, 0), value=BLANK)

    def forward(self, context: Tensor) -> Tensor:
        return self.affine(self.stack(self._embed(context), torch.full([len(context)], context.shape[1])))

    def start(self, batch: int, device: torch.device) -> Tensor:
        empty = torch.zeros(batch, len(self.stack.cells), 2, self.stack.width, device=device)
        return self.advance(empty.to(self.affine.weight.dtype), torch.full([batch], BLANK, device=device))

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        return self.stack.step(self._embed(tokens), state)

    def output(self, state: Tensor) -> Tensor:
        return self.affine(state[:, -1, 0])


@dataclass(frozen=True)
class LstmTransducer:
    """The defaults are MLPerf's: 49,006,080 parameters with 80 mel bins and 1,024 classes."""

    stacking: int = 3  # feature frames joined into one input
    width: int = 1024  # of the encoder's layers
    lower_layers: int = 2
    reduction: int = 2  # frames joined between the lower and the upper layers
    upper_layers: int = 3
    dropout: float = 0.1
    predictor_width: int = 512
    predictor_layers: int = 2
    predictor_dropout: float = 0.3
    joint_width: int = 512
    joint_dropout: float = 0.3
    init_scale: float = 0.5  # multiplies the LSTMs' initial weights and biases
    monotonic: bool = False

    def __post_init__(self) -> None:
        check_fields(self, "stacking width lower_layers reduction upper_layers", 1)
        check_fields(self, "predictor_width predictor_layers joint_width", 1)
        check_fields(self, "dropout predictor_dropout joint_dropout", 0, 1, below=True)
        check_range("init_scale", self.init_scale, 0, above=True)

    def build(self, bins: int, classes: int, ctc_classes: int) -> Transducer:
        lower = LstmStack(self.stacking * bins, self.width, self.lower_layers, self.dropout, self.init_scale)
        upper = LstmStack(self.reduction * self.width, self.width, self.upper_layers, self.dropout, self.init_scale)
        history = LstmStack(
            self.predictor_width, self.predictor_width, self.predictor_layers, self.predictor_dropout, self.init_scale
        )
        return Transducer(
            LstmEncoder(lower, upper, self.stacking, self.reduction),
            self.width,
            LstmPredictor(classes, history, self.joint_width),
            Joint(self.joint_width, classes, self.joint_dropout, self.monotonic),
            ctc_classes,
        )
