"""Models for LF-MMI, which Kaldi calls chain models: a head over any encoder, and Kaldi's own TDNN-F."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from asr.errors import SettingError, check_choice, check_fields, check_range
from asr.models.deltas import Deltas
from asr.models.encoders.base import Encoder, EncoderSettings, build_encoder, check_encoder_settings
from asr.models.layers import MaskedBatchNorm, frame_mask, masked_linear, remove_mean
from asr.models.tdnnf import Subsampler, TdnnfLayer


class Head(nn.Module):
    """Kaldi's "prefinal" block and an output layer.

    Args:
        inputs: The width of the input, and of the bottleneck before the output layer.
        width: The width of the hidden layer.
        pdfs: The number of outputs.
    """

    def __init__(self, inputs: int, width: int, pdfs: int) -> None:
        super().__init__()
        self.affine = nn.Linear(inputs, width)
        self.wide_norm = MaskedBatchNorm(width)
        self.linear = nn.Linear(width, inputs, bias=False)  # kept semi-orthogonal
        self.narrow_norm = MaskedBatchNorm(inputs)
        self.output = nn.Linear(inputs, pdfs)
        # Large outputs would favour arbitrary alignments. Kaldi starts at 0, which LAMB could hardly grow from.
        nn.init.normal_(self.output.weight, std=0.1 / inputs**0.5)
        nn.init.zeros_(self.output.bias)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        wide = self.wide_norm(masked_linear(self.affine, x, mask), mask, relu=True)
        narrow = self.narrow_norm(masked_linear(self.linear, wide, mask), mask)
        return self.output(narrow)


class ChainModel(nn.Module, ABC):
    """What every chain model has above its encoder: a bottleneck, the LF-MMI head and a cross-entropy head."""

    def _add_heads(self, encoder_width: int, bottleneck: int, head_width: int, pdfs: int, xent_pdfs: int) -> None:
        """Create the layers above the encoder. With `xent_pdfs` of 0, there is no cross-entropy head."""
        self.linear = nn.Linear(encoder_width, bottleneck, bias=False)  # kept semi-orthogonal
        self.chain = Head(bottleneck, head_width, pdfs)
        self.xent = Head(bottleneck, head_width, xent_pdfs) if xent_pdfs else None

    def _heads(self) -> list[Head]:
        return [self.chain] if self.xent is None else [self.chain, self.xent]

    @abstractmethod
    def _encode(self, features: Tensor, lengths: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the encoder's output, its lengths and its mask."""

    def forward(self, features: Tensor, lengths: Tensor, progress: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
        """Score every pdf in every output frame.

        Args:
            features: The features, of shape (B, T, bins).
            lengths: The number of real frames in each utterance, on the CPU.
            progress: The fraction of training that is done, from 0 to 1. A dropout schedule follows it.

        Returns:
            The log-likelihoods (B, T', pdfs), their lengths and, in training only, the cross-entropy head's logits.
        """
        x, frames, mask = self._encode(features, lengths, progress)
        x = masked_linear(self.linear, x, mask)
        log_likelihoods = self.chain(x, mask)
        xent_logits = self.xent(x, mask) if self.xent is not None and self.training else None
        return log_likelihoods, frames, xent_logits

    def forward_with_xent(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `forward` does, but with the cross-entropy head's logits outside training too."""
        assert self.xent is not None
        x, frames, mask = self._encode(features, lengths, 0.0)
        x = self.linear(x)
        return self.chain(x, mask), frames, self.xent(x, mask)

    @abstractmethod
    def output_lengths(self, lengths: Tensor) -> Tensor:
        """Return the number of output frames for each number of feature frames."""

    @abstractmethod
    def list_blocks(self) -> list[nn.Module]:
        """Return the submodules that may be sharded, compiled or recomputed one at a time."""

    @abstractmethod
    def semi_orthogonal_weights(self) -> list[Tensor]:
        """Return the weight matrices that the optimizer keeps semi-orthogonal."""


@dataclass(frozen=True)
class ChainHead:
    """Kaldi's LF-MMI and cross-entropy heads over any encoder.

    Attributes:
        head_width: The width of each head's hidden layer.
        head_bottleneck: The width of the semi-orthogonal bottlenecks before and after that layer.
        encoder: The run's `encoder` section supplies this.
    """

    head_width: int = 256
    head_bottleneck: int = 96
    encoder: EncoderSettings = field(kw_only=True)

    family: ClassVar[str] = "chain"

    def __post_init__(self) -> None:
        check_fields(self, "head_width head_bottleneck", 1)
        check_encoder_settings(self.encoder)

    @property
    def subsampling(self) -> int:
        """The number of feature frames for each output frame."""
        return self.encoder.subsampling

    def build(self, bins: int, pdfs: int, xent_pdfs: int) -> "EncoderChainModel":
        """Return a new model for features of `bins` values. With `xent_pdfs` of 0, it has no cross-entropy head."""
        return EncoderChainModel(build_encoder(self.encoder, bins), self, pdfs, xent_pdfs)


class EncoderChainModel(ChainModel):
    """The chain model that `ChainHead` describes.

    Args:
        encoder: Any encoder.
        settings: The sizes of the heads.
        pdfs: The number of outputs of the LF-MMI head.
        xent_pdfs: The number of outputs of the cross-entropy head, or 0 for no such head.
    """

    def __init__(self, encoder: Encoder, settings: ChainHead, pdfs: int, xent_pdfs: int) -> None:
        super().__init__()
        self.encoder = encoder
        self._add_heads(encoder.width, settings.head_bottleneck, settings.head_width, pdfs, xent_pdfs)

    def _encode(self, features: Tensor, lengths: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        x, frames = self.encoder(features, lengths)
        return x, frames, frame_mask(frames, x)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return self.encoder.output_lengths(lengths)

    def list_blocks(self) -> list[nn.Module]:
        return [*self.encoder.list_blocks(), *self._heads()]

    def semi_orthogonal_weights(self) -> list[Tensor]:
        of_heads = [head.linear.weight for head in self._heads()]
        return [*self.encoder.semi_orthogonal_weights(), self.linear.weight, *of_heads]


@dataclass(frozen=True)
class TdnnfChain:
    """Kaldi's TDNN-F chain model (Povey et al., 2018), which outputs one frame for every three feature frames.

    The defaults are those of Kaldi's AISHELL s10 recipe, except for `cepstra`, `deltas` and `constraint_period`.

    Attributes:
        width: The number of channels of each TDNN-F layer, and of each head's hidden layer.
        bottleneck: The number of channels between the two factors of each TDNN-F layer.
        head_bottleneck: The width of the bottlenecks before and after each head's hidden layer.
        channels: The number of channels of two convolutions over the mel bins that lower the frame rate. With 0,
            there are none, and the model takes Kaldi's deltas instead.
        cepstra: Whether the log-mel features are turned into cepstra first, which are Kaldi's input. Normalising
            them amplifies the noisy ones, which can stall training from a flat start. It needs `channels` of 0.
        full_rate_layers: The number of TDNN-F layers before the frame rate is lowered. It must be 0 unless
            `channels` is 0.
        dilations: At the lowered frame rate, there is one TDNN-F layer for each entry, which is the distance between
            the frames that it reads. With 0, it reads one frame.
        dropout: The strength of dropout at its peak: each utterance's channels are scaled by random factors within
            1 ± 2 × dropout.
        dropout_start: Dropout starts to rise from 0 at this fraction of training.
        dropout_peak: Dropout peaks at this fraction of training, and is back at 0 by the end.
        deltas: The deltas that a model with `channels` of 0 takes. `regression` is Kaldi's add-deltas, as in the s10
            recipe: the slope over ±2 frames, and the slope of that. `differences` are those of nnet3's delta layer:
            x[t+1] - x[t-1], and x[t+2] - 2x[t] + x[t-2].
        constraint_period: The semi-orthogonal constraint follows one optimizer step in this many. Kaldi's s10 recipe
            has 2.
    """

    width: int = 1024
    bottleneck: int = 128
    head_bottleneck: int = 256
    channels: int = 0
    cepstra: bool = False
    full_rate_layers: int = 3
    dilations: tuple[int, ...] = (0, 1, 1, 1, 1, 1, 1, 1, 1)
    dropout: float = 0.5
    dropout_start: float = 0.2
    dropout_peak: float = 0.5
    deltas: str = "differences"
    constraint_period: int = 1

    family: ClassVar[str] = "chain"
    subsampling: ClassVar[int] = 3

    def __post_init__(self) -> None:
        check_fields(self, "width bottleneck head_bottleneck constraint_period", 1)
        check_choice("deltas", self.deltas, "differences", "regression")
        check_fields(self, "channels full_rate_layers", 0)
        check_range("dropout", self.dropout, 0, 0.5)
        check_range("dropout_start", self.dropout_start, 0, 1, below=True)
        check_range("dropout_peak", self.dropout_peak, self.dropout_start, 1)
        if self.channels and self.full_rate_layers:
            raise SettingError("full_rate_layers", self.full_rate_layers, "0, unless model.channels=0")
        if self.channels and self.cepstra:
            raise SettingError("cepstra", self.cepstra, "false, unless model.channels=0")
        if min(self.dilations, default=-1) < 0:
            raise SettingError("dilations", list(self.dilations), "a list of one or more numbers, none negative")

    def dropout_at(self, progress: float) -> float:
        """Return the strength of dropout when the fraction `progress` of training is done."""
        return float(np.interp(progress, [self.dropout_start, self.dropout_peak, 1 + 1e-9], [0, self.dropout, 0]))

    def ramps(self, progress: float) -> dict[str, float]:
        """Return, by name, the values that follow the fraction of training that is done."""
        return {"the strength of dropout (model.dropout)": self.dropout_at(progress)} if self.dropout else {}

    def build(self, bins: int, pdfs: int, xent_pdfs: int) -> "TdnnfChainModel":
        """Return a new model for features of `bins` values. With `xent_pdfs` of 0, it has no cross-entropy head."""
        return TdnnfChainModel(self, bins, pdfs, xent_pdfs)


class TdnnfChainModel(ChainModel):
    """The chain model that `TdnnfChain` describes. It takes raw log-mel features.

    Its layers are not inside an `Encoder`, since names such as `layers.0` are checkpoint keys and patterns that
    users write in `train.freeze` and `optim.groups`.

    Args:
        settings: The sizes of the layers.
        bins: The number of values in each feature frame.
        pdfs: The number of outputs of the LF-MMI head.
        xent_pdfs: The number of outputs of the cross-entropy head, or 0 for no such head.
    """

    def __init__(self, settings: TdnnfChain, bins: int, pdfs: int, xent_pdfs: int) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        self.deltas = None if settings.channels else Deltas(bins, settings.cepstra, settings.deltas)
        self.input_norm = MaskedBatchNorm(bins if settings.channels else 3 * bins)
        if settings.channels:
            self.input: nn.Module = Subsampler(bins, settings.channels, width, settings.subsampling)
        else:
            self.input = nn.Linear(3 * bins, width)
        self.norm = MaskedBatchNorm(width)
        dilations = (1,) * settings.full_rate_layers + settings.dilations
        self.layers = nn.ModuleList(TdnnfLayer(width, settings.bottleneck, dilation, 0.0) for dilation in dilations)
        self._add_heads(width, settings.head_bottleneck, width, pdfs, xent_pdfs)

    def _encode(self, features: Tensor, lengths: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        settings = self.settings
        factor = settings.subsampling
        # The layers' mode decides, since train.rank_invariant turns them off and leaves the model itself training.
        dropout = settings.dropout_at(progress) if self.layers.training else 0.0
        x, mask = remove_mean(features, lengths)
        x = x * mask
        if self.deltas is not None:
            x = self.deltas(x, mask)
        x = self.input(self.input_norm(x, mask))
        if settings.channels:
            mask = mask[:, ::factor].contiguous()
        x = self.norm(x, mask, relu=True, dropout=dropout)
        for index, layer in enumerate(self.layers):
            if index == settings.full_rate_layers and not settings.channels:
                x = x[:, ::factor].contiguous()
                mask = mask[:, ::factor].contiguous()
            x = layer(x, mask, dropout)
        return x, self.output_lengths(lengths), mask

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return (lengths + self.settings.subsampling - 1) // self.settings.subsampling

    def list_blocks(self) -> list[nn.Module]:
        return [*self.layers, *self._heads()]

    def semi_orthogonal_weights(self) -> list[Tensor]:
        return [part.linear.weight for part in self.modules() if isinstance(part, ChainModel | TdnnfLayer | Head)]
