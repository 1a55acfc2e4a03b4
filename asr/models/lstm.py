"""The transducers with an LSTM predictor: a head for any encoder, as in Parakeet, and MLPerf's whole RNN-T."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.errors import check_fields, check_range
from asr.models.encoders.base import EncoderSettings, build_encoder, check_encoder_settings
from asr.models.encoders.lstm import LstmEncoderSettings, LstmStack
from asr.models.joint import Joint, check_durations
from asr.models.transducer import Predictor, Transducer
from asr.text.units import BLANK


class LstmPredictor(Predictor):
    """A predictor that reads all earlier tokens with an LSTM.

    Args:
        classes: The number of tokens, blank included.
        stack: The LSTM layers. The embeddings have their width.
        joint_width: The width of the joint network's input.
        embeds_blank: Whether blank, which starts every transcript, has an embedding. If not, it is the zero vector,
            and token k has row k - 1.
    """

    def __init__(self, classes: int, stack: LstmStack, joint_width: int, embeds_blank: bool = False) -> None:
        super().__init__()
        self.embeds_blank = embeds_blank
        self.embedding = nn.Embedding(classes if embeds_blank else classes - 1, stack.width)
        self.stack = stack
        self.affine = nn.Linear(stack.width, joint_width)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self.embeds_blank:
            return self.embedding(tokens)
        embeddings = self.embedding((tokens - 1).clamp(min=0))
        return torch.where((tokens > BLANK)[..., None], embeddings, 0)

    def contexts(self, tokens: Tensor) -> Tensor:
        return F.pad(tokens, (1, 0), value=BLANK)

    def forward(self, context: Tensor) -> Tensor:
        lengths = torch.full([len(context)], context.shape[1])
        return self.affine(self.stack(self._embed(context), lengths))

    def start(self, batch: int, device: torch.device) -> Tensor:
        shape = (batch, len(self.stack.cells), 2, self.stack.width)
        empty = torch.zeros(shape, dtype=self.affine.weight.dtype, device=device)
        return self.advance(empty, torch.full([batch], BLANK, device=device))

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        return self.stack.step(self._embed(tokens), state)

    def output(self, state: Tensor) -> Tensor:
        return self.affine(state[:, -1, 0])

    def list_blocks(self) -> list[nn.Module]:
        return [self.stack]


@dataclass(frozen=True)
class LstmTransducerHead:
    """A transducer with an LSTM predictor, over any encoder. The default sizes are Parakeet's.

    Attributes:
        predictor_width: The number of units in each of the predictor's layers, and the width of its embeddings.
        predictor_layers: The number of the predictor's layers.
        predictor_dropout: The probability of dropout after each of the predictor's layers.
        joint_width: The width of the joint network's hidden layer.
        joint_dropout: The probability of dropout after the joint network's ReLU.
        durations: With a list such as [0,1,2,3,4], the model is a token-and-duration transducer (TDT), which also
            predicts how many frames to move on by. A frame can then emit several tokens if 0 is in the list.
        monotonic: Whether a frame emits at most one token. If false, it may emit any number, as in Graves's RNN-T.
        blank_prior: The probability of blank before training, in the joint network and in the CTC head. If null, all
            tokens start out about equally likely.
        encoder: The run's `encoder` section supplies this.
    """

    predictor_width: int = 640
    predictor_layers: int = 2
    predictor_dropout: float = 0.2
    joint_width: int = 640
    joint_dropout: float = 0.2
    durations: tuple[int, ...] = ()
    monotonic: bool = False
    blank_prior: float | None = None
    encoder: EncoderSettings = field(kw_only=True)

    family: ClassVar[str] = "transducer"

    def __post_init__(self) -> None:
        check_fields(self, "predictor_width predictor_layers joint_width", 1)
        check_fields(self, "predictor_dropout joint_dropout", 0, 1, below=True)
        check_durations(self.durations)
        check_range("blank_prior", self.blank_prior, 0, 1, above=True, below=True)
        check_encoder_settings(self.encoder)

    @property
    def subsampling(self) -> int:
        """The number of feature frames for each output frame."""
        return self.encoder.subsampling

    def build(self, bins: int, classes: int, ctc_classes: int) -> Transducer:
        """Return a new model for features of `bins` values. With `ctc_classes` of 0, it has no CTC head."""
        encoder = build_encoder(self.encoder, bins)
        stack = LstmStack(self.predictor_width, self.predictor_width, self.predictor_layers, self.predictor_dropout, 1)
        predictor = LstmPredictor(classes, stack, self.joint_width, embeds_blank=True)
        joint = Joint(self.joint_width, classes, self.joint_dropout, self.monotonic, self.durations)
        model = Transducer(encoder, encoder.width, predictor, joint, ctc_classes, emits_unknown=True)
        if self.blank_prior:
            model.favour_blank(self.blank_prior)
        return model


@dataclass(frozen=True)
class LstmTransducer:
    """MLPerf's RNN-T, which takes normalised features.

    With the defaults, 80 mel bins and 1,024 classes, it has MLPerf's 49,006,080 parameters.

    Attributes:
        stacking: This many feature frames are joined into one input of the encoder's lower layers.
        width: The number of units in each of the encoder's layers.
        lower_layers: The number of encoder layers before the frame rate is lowered.
        reduction: This many output frames of the lower layers are joined into one input of the upper layers.
        upper_layers: The number of encoder layers after the frame rate is lowered.
        dropout: The probability of dropout after each of the encoder's layers.
        predictor_width: The number of units in each of the predictor's layers, and the width of its embeddings.
        predictor_layers: The number of the predictor's layers.
        predictor_dropout: The probability of dropout after each of the predictor's layers.
        joint_width: The width of the joint network's hidden layer.
        joint_dropout: The probability of dropout after the joint network's ReLU.
        init_scale: The initial weights and biases of all LSTMs are multiplied by this.
        monotonic: Whether a frame emits at most one token. If false, it may emit any number, as in Graves's RNN-T.
    """

    stacking: int = 3
    width: int = 1024
    lower_layers: int = 2
    reduction: int = 2
    upper_layers: int = 3
    dropout: float = 0.1
    predictor_width: int = 512
    predictor_layers: int = 2
    predictor_dropout: float = 0.3
    joint_width: int = 512
    joint_dropout: float = 0.3
    init_scale: float = 0.5
    monotonic: bool = False

    family: ClassVar[str] = "transducer"
    tensor_parallel_obstacle: ClassVar[str] = LstmEncoderSettings.tensor_parallel_obstacle

    def __post_init__(self) -> None:
        self._encoder_settings()  # checks the encoder's fields
        check_fields(self, "predictor_width predictor_layers joint_width", 1)
        check_fields(self, "predictor_dropout joint_dropout", 0, 1, below=True)

    def _encoder_settings(self) -> LstmEncoderSettings:
        return LstmEncoderSettings(
            stacking=self.stacking,
            width=self.width,
            lower_layers=self.lower_layers,
            reduction=self.reduction,
            upper_layers=self.upper_layers,
            dropout=self.dropout,
            init_scale=self.init_scale,
            normalise=False,
        )

    @property
    def subsampling(self) -> int:
        """The number of feature frames for each output frame."""
        return self._encoder_settings().subsampling

    def build(self, bins: int, classes: int, ctc_classes: int) -> Transducer:
        """Return a new model for features of `bins` values. With `ctc_classes` of 0, it has no CTC head."""
        encoder = self._encoder_settings().build(bins)
        stack = LstmStack(
            self.predictor_width, self.predictor_width, self.predictor_layers, self.predictor_dropout, self.init_scale
        )
        predictor = LstmPredictor(classes, stack, self.joint_width)
        joint = Joint(self.joint_width, classes, self.joint_dropout, self.monotonic)
        return Transducer(encoder, self.width, predictor, joint, ctc_classes)
