"""The transducer: an encoder, a stateless predictor and a joint network, with a CTC head that serves training only."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.errors import check_fields, check_range
from asr.models.blocks import blocks_of
from asr.models.ctc import CtcLogits, favour_blank
from asr.models.encoders.base import Encoder, EncoderSettings, build_encoder, check_encoder_settings, no_middle_output
from asr.models.encoders.tdnnf import TdnnfEncoderSettings
from asr.models.joint import Joint, check_durations
from asr.text.units import BLANK

_NO_TOKEN = -1  # sherpa-onnx starts with the context [-1, ..., -1, 0]


class Predictor(nn.Module):
    """The interface of a prediction network, which summarises the tokens emitted so far.

    Training calls `predictor(predictor.contexts(tokens))`, which maps tokens (B, U) to (B, U + 1, joint_width).
    A search goes token by token instead, and holds a state: one tensor with a row for each hypothesis.
    """

    def contexts(self, tokens: Tensor) -> Tensor:
        """Return the input of `forward` for whole transcripts (B, U)."""
        raise NotImplementedError

    def start(self, batch: int, device: torch.device) -> Tensor:
        """Return the state of `batch` hypotheses before their first token."""
        raise NotImplementedError

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        """Return the state after each hypothesis has emitted one more token. `tokens` has the shape (B)."""
        raise NotImplementedError

    def output(self, state: Tensor) -> Tensor:
        """Return the joint network's input (B, joint_width) for a state."""
        raise NotImplementedError


class StatelessPredictor(Predictor):
    """A predictor that reads only the last few tokens.

    Args:
        classes: The number of tokens, blank included.
        width: The width of each token's embedding.
        context: The number of tokens that it reads.
        joint_width: The width of the joint network's input.
        dropout: The probability of dropout on the embeddings.
        masking: The probability that it reads no tokens at all for a training utterance.
    """

    def __init__(
        self, classes: int, width: int, context: int, joint_width: int, dropout: float, masking: float
    ) -> None:
        super().__init__()
        self.context = context
        self.dropout = dropout
        self.masking = masking
        self.embedding = nn.Embedding(classes, width)
        self.affine = nn.Linear(context * width, joint_width)

    def start(self, batch: int, device: torch.device) -> Tensor:
        return self.contexts(torch.zeros(batch, 0, dtype=torch.int64, device=device))[:, 0]

    def advance(self, state: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat([state[:, 1:], tokens[:, None]], 1)

    def output(self, state: Tensor) -> Tensor:
        return self(state)

    def contexts(self, tokens: Tensor) -> Tensor:
        """Return the tokens (B, U + 1, context) that precede each of `tokens` (B, U), and those before the end."""
        started = F.pad(tokens, (1, 0), value=BLANK)
        return F.pad(started, (self.context - 1, 0), value=_NO_TOKEN).unfold(1, self.context, 1)

    def forward(self, context: Tensor) -> Tensor:
        """Map tokens (B, ..., context) to the joint network's input (B, ..., joint_width)."""
        embeddings = self.embedding(context.clamp(min=0))
        x = embeddings.masked_fill((context < 0)[..., None], 0).flatten(-2)
        if self.training and self.masking:
            # Hiding the context of whole utterances makes the encoder carry the words; on little
            # text the predictor would otherwise learn the transcripts by heart.
            one_per_utterance = [len(x)] + [1] * (x.dim() - 1)
            hidden = torch.rand(one_per_utterance, device=x.device) < self.masking
            x = x.masked_fill(hidden, 0)
        return self.affine(F.dropout(x, self.dropout, self.training))


class Transducer(nn.Module):
    """A whole transducer.

    Args:
        encoder: It maps features (B, T, bins) and their lengths to outputs (B, T', width) and their lengths.
        width: The width of the encoder's output.
        predictor: The prediction network.
        joint: The joint network.
        ctc_classes: The number of outputs of the CTC head. With 0, there is no such head.
        emits_unknown: Whether greedy search emits <unk> like any other token, as NeMo's does. Otherwise it counts
            as blank, as it does in icefall.
    """

    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        predictor: Predictor,
        joint: Joint,
        ctc_classes: int,
        emits_unknown: bool = False,
    ) -> None:
        super().__init__()
        self.emits_unknown = emits_unknown
        self.encoder = encoder
        self.to_joint = nn.Linear(width, joint.output.in_features)
        self.predictor = predictor
        self.joint = joint
        self.ctc_output = nn.Linear(width, ctc_classes) if ctc_classes else None

    def favour_blank(self, probability: float) -> None:
        """Give blank about this probability in a new model's joint network and CTC head."""
        self.joint.favour_blank(probability)
        if self.ctc_output is not None:
            favour_blank(self.ctc_output, probability)

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the joint network's input, its lengths and, in training only, the CTC head's logits."""
        x, frames = self.encoder(features, lengths)
        enc = self.to_joint(x)
        ctc_logits = self.ctc_output(x) if self.ctc_output is not None and self.training else None
        return enc, frames, ctc_logits

    def encode_with_middle(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, CtcLogits]:
        """Return the joint network's input, its lengths, and the CTC head's logits for the last and a middle layer."""
        assert self.ctc_output is not None
        forward_with_middle = getattr(self.encoder, "forward_with_middle", None)  # the encoder may be a plain module
        if forward_with_middle is None:
            raise no_middle_output(self.encoder)
        x, middle, frames = forward_with_middle(features, lengths)
        return self.to_joint(x), frames, CtcLogits.of_both(self.ctc_output, x, middle)

    def output_lengths(self, lengths: Tensor) -> Tensor | None:
        """Return the lengths that `encode` will return, or None if the encoder is a plain module that cannot say."""
        return self.encoder.output_lengths(lengths) if isinstance(self.encoder, Encoder) else None

    def list_blocks(self) -> list[nn.Module]:
        """Return the submodules that may be sharded, compiled or recomputed one at a time."""
        return blocks_of(self.encoder) + blocks_of(self.predictor)

    def semi_orthogonal_weights(self) -> list[Tensor]:
        """Return the weight matrices that the optimizer keeps semi-orthogonal."""
        of_encoder = getattr(self.encoder, "semi_orthogonal_weights", None)  # the encoder may be a plain module
        return [] if of_encoder is None else list(of_encoder())


@dataclass(frozen=True)
class StatelessHeadSettings:
    """The predictor and the joint network of a stateless transducer.

    Attributes:
        context: The number of earlier tokens that the predictor reads.
        embedding: The width of each token's embedding in the predictor.
        predictor_dropout: The probability of dropout on those embeddings.
        predictor_masking: The fraction of training utterances for which the predictor reads no tokens at all. On
            little text, this keeps it from learning the transcripts by heart.
        joint_width: The width of the joint network's hidden layer.
        joint_dropout: The probability of dropout after the joint network's ReLU.
        monotonic: Whether a frame emits at most one token, as in sherpa-onnx's search. If false, it may emit any
            number, as in Graves's RNN-T. A stateless predictor must then tell a repeated word from the one just
            emitted, which takes much data to learn.
        blank_prior: The probability of blank before training, in the joint network and in the CTC head. If null, all
            tokens start out about equally likely, and CTC can then settle on emitting at the utterance's edges.
        durations: With a list such as [0,1,2,3,4], the model is a token-and-duration transducer (TDT), which also
            predicts how many frames to move on by. A frame can then emit several tokens if 0 is in the list.
    """

    context: int = 2
    embedding: int = 32
    predictor_dropout: float = 0.2
    predictor_masking: float = 0.8
    joint_width: int = 128
    joint_dropout: float = 0.0
    monotonic: bool = True
    blank_prior: float | None = field(default=None, kw_only=True)
    durations: tuple[int, ...] = field(default=(), kw_only=True)

    family: ClassVar[str] = "transducer"

    def __post_init__(self) -> None:
        check_fields(self, "context embedding joint_width", 1)
        check_fields(self, "predictor_dropout predictor_masking joint_dropout", 0, 1, below=True)
        check_range("blank_prior", self.blank_prior, 0, 1, above=True, below=True)
        check_durations(self.durations)

    def _build_around(
        self, make_encoder: Callable[[], tuple[nn.Module, int]], classes: int, ctc_classes: int
    ) -> Transducer:
        """Return a transducer around the encoder that `make_encoder` returns, together with its width."""
        # A seed's initial weights depend on this order: the predictor, the encoder, the joint network.
        predictor = StatelessPredictor(
            classes, self.embedding, self.context, self.joint_width, self.predictor_dropout, self.predictor_masking
        )
        encoder, width = make_encoder()
        joint = Joint(self.joint_width, classes, self.joint_dropout, self.monotonic, self.durations)
        model = Transducer(encoder, width, predictor, joint, ctc_classes, emits_unknown=bool(self.durations))
        if self.blank_prior:
            model.favour_blank(self.blank_prior)
        return model


@dataclass(frozen=True)
class TransducerHead(StatelessHeadSettings):
    """A stateless transducer over any encoder.

    Attributes:
        encoder: The run's `encoder` section supplies this.
    """

    encoder: EncoderSettings = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoder_settings(self.encoder)

    @property
    def subsampling(self) -> int:
        """The number of feature frames for each output frame."""
        return self.encoder.subsampling

    def build(self, bins: int, classes: int, ctc_classes: int) -> Transducer:
        """Return a new model for features of `bins` values. With `ctc_classes` of 0, it has no CTC head."""

        def make_encoder() -> tuple[nn.Module, int]:
            encoder = build_encoder(self.encoder, bins)
            return encoder, encoder.width

        return self._build_around(make_encoder, classes, ctc_classes)


@dataclass(frozen=True)
class _OutputWidth:
    """A base class of its own keeps `width` the first positional argument of `TransducerSettings`.

    Attributes:
        width: The width of the encoder's output.
    """

    width: int = 256


@dataclass(frozen=True)
class TransducerSettings(StatelessHeadSettings, _OutputWidth):
    """A stateless transducer with a built-in encoder, which a subclass supplies by its method `encoder`.

    Such an encoder serves this family only. One written as an `EncoderSettings` serves every family.
    """

    def __post_init__(self) -> None:
        check_range("width", self.width, 1)
        super().__post_init__()

    def encoder(self, bins: int) -> nn.Module:
        """Return a module that maps features (B, T, bins) and their lengths to (B, T', width) and its lengths."""
        raise NotImplementedError

    def build(self, bins: int, classes: int, ctc_classes: int) -> Transducer:
        """Return a new model for features of `bins` values. With `ctc_classes` of 0, it has no CTC head."""
        return self._build_around(lambda: (self.encoder(bins), self.width), classes, ctc_classes)


def subsampling_of(model: object, bins: int) -> int | None:
    """Return the number of feature frames for each output frame, given the settings of a transducer.

    If they do not state it, their built-in encoder is measured on features of `bins` values. Settings that have
    neither give None.
    """
    stated: int | None = getattr(model, "subsampling", None)
    if stated is not None or not isinstance(model, TransducerSettings):
        return stated
    frames = 960
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        encoder = model.encoder(bins).eval()
        _, output_frames = encoder(torch.randn(1, frames, bins), torch.tensor([frames]))
    return max(1, round(frames / int(output_frames)))


@dataclass(frozen=True)
class TdnnfTransducer(TransducerSettings):
    """A stateless transducer with a built-in TDNN-F encoder.

    Attributes:
        channels: The number of channels of the two convolutions that lower the frame rate.
        bottleneck: The number of channels between the two factors of each TDNN-F layer.
        dilations: There is one TDNN-F layer for each entry, which is the distance between the frames that it reads.
        subsampling: The number of feature frames for each output frame: 2, 3 or 4. sherpa-onnx's timestamps assume 4.
        dropout: In training, each utterance's channels are scaled by random factors within 1 ± 2 × dropout.
        input_bins: The encoder reads only this many of the lowest mel bins, or all of them if null. Use it for
            8 kHz audio that was upsampled, whose higher bins hold only artefacts of resampling.
    """

    channels: int = 16
    bottleneck: int = 64
    dilations: tuple[int, ...] = (1, 2, 2, 3, 3)
    subsampling: int = 4
    dropout: float = 0.1
    input_bins: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._encoder_settings()  # checks the encoder's fields

    def _encoder_settings(self) -> TdnnfEncoderSettings:
        return TdnnfEncoderSettings(
            width=self.width,
            channels=self.channels,
            bottleneck=self.bottleneck,
            dilations=self.dilations,
            subsampling=self.subsampling,
            dropout=self.dropout,
            input_bins=self.input_bins,
        )

    def encoder(self, bins: int) -> nn.Module:
        return self._encoder_settings().build(bins)
