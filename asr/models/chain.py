"""Kaldi's TDNN-F for LF-MMI (Povey et al., 2018): one frame in three, a chain head and a cross-entropy head."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.functional import create_dct

from asr.errors import SettingError, check_fields, check_range
from asr.models.layers import MaskedBatchNorm, frame_mask, remove_mean
from asr.models.tdnnf import Subsampler, TdnnfLayer

SUBSAMPLING = 3


@dataclass(frozen=True)
class TdnnfChain:
    """The defaults are those of Kaldi's AISHELL s10 recipe, but for `cepstra`."""

    width: int = 1024
    bottleneck: int = 128
    head_bottleneck: int = 256
    channels: int = 0  # of two convolutions over the mel bins that lower the frame rate; 0: deltas instead
    cepstra: bool = False  # Kaldi's input. Normalising them lifts the noisy ones, which can stall a flat start
    full_rate_layers: int = 3  # TDNN-F layers before the frame rate is lowered
    dilations: tuple[int, ...] = (0, 1, 1, 1, 1, 1, 1, 1, 1)  # one layer each after that; 0 sees one frame
    dropout: float = 0.5  # at its peak
    dropout_start: float = 0.2  # shares of training: it rises from 0 here,
    dropout_peak: float = 0.5  # peaks here, and is back to 0 at the end

    family: ClassVar[str] = "chain"

    def __post_init__(self) -> None:
        check_fields(self, "width bottleneck head_bottleneck", 1)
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

    @property
    def subsampling(self) -> int:
        """The feature frames for each output frame."""
        return SUBSAMPLING

    def dropout_at(self, progress: float) -> float:
        return float(np.interp(progress, [self.dropout_start, self.dropout_peak, 1 + 1e-9], [0, self.dropout, 0]))

    def build(self, bins: int, pdfs: int, xent_pdfs: int) -> "ChainModel":
        return ChainModel(self, bins, pdfs, xent_pdfs)


class Deltas(nn.Module):
    """Log-mel features or their cepstra, with Kaldi's differences: x[t+1] - x[t-1] and x[t+2] - 2x[t] + x[t-2]."""

    dct: Tensor | None

    def __init__(self, bins: int, cepstra: bool) -> None:
        super().__init__()
        self.register_buffer("dct", create_dct(bins, bins, "ortho") if cepstra else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.dct is not None:
            with torch.autocast(x.device.type, enabled=False):
                x = x @ self.dct
        wide = F.pad(x, (0, 0, 2, 2))
        return torch.cat([x, wide[:, 3:-1] - wide[:, 1:-3], wide[:, 4:] - 2 * x + wide[:, :-4]], 2)


class Head(nn.Module):
    def __init__(self, inputs: int, width: int, pdfs: int) -> None:
        super().__init__()
        self.affine, self.wide_norm = nn.Linear(inputs, width), MaskedBatchNorm(width)
        self.linear, self.narrow_norm = nn.Linear(width, inputs, bias=False), MaskedBatchNorm(inputs)
        self.output = nn.Linear(inputs, pdfs)
        # Large outputs would favour arbitrary alignments. Kaldi starts at 0, which LAMB could hardly grow from.
        nn.init.normal_(self.output.weight, std=0.1 / inputs**0.5)
        nn.init.zeros_(self.output.bias)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        wide = self.wide_norm(self.affine(x), mask, relu=True)
        return self.output(self.narrow_norm(self.linear(wide), mask))


class ChainModel(nn.Module):
    def __init__(self, settings: TdnnfChain, bins: int, pdfs: int, xent_pdfs: int) -> None:
        super().__init__()
        self.settings, width, narrow = settings, settings.width, settings.head_bottleneck
        self.deltas = nn.Identity() if settings.channels else Deltas(bins, settings.cepstra)
        self.input_norm = MaskedBatchNorm(bins if settings.channels else 3 * bins)
        self.input = (
            Subsampler(bins, settings.channels, width, SUBSAMPLING) if settings.channels else nn.Linear(3 * bins, width)
        )
        self.norm = MaskedBatchNorm(width)
        dilations = (1,) * settings.full_rate_layers + settings.dilations
        self.layers = nn.ModuleList(TdnnfLayer(width, settings.bottleneck, dilation, 0.0) for dilation in dilations)
        self.linear = nn.Linear(width, narrow, bias=False)
        self.chain = Head(narrow, width, pdfs)
        self.xent = Head(narrow, width, xent_pdfs) if xent_pdfs else None

    def forward(self, features: Tensor, lengths: Tensor, progress: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
        """Raw log-mel features (B, T, bins) -> log-likelihoods (B, T / 3, pdfs), their lengths and, in training,
        the cross-entropy head's logits. `progress`, from 0 to 1 over training, sets the dropout."""
        dropout = self.settings.dropout_at(progress) if self.training else 0.0
        x, mask = remove_mean(features, lengths)
        x = self.input(self.input_norm(self.deltas(x * mask), mask))
        frames = (lengths + SUBSAMPLING - 1) // SUBSAMPLING
        if self.settings.channels:
            mask = frame_mask(frames, x)
        x = self.norm(x, mask, relu=True, dropout=dropout)
        for index, layer in enumerate(self.layers):
            if index == self.settings.full_rate_layers and not self.settings.channels:
                x = x[:, ::SUBSAMPLING].contiguous()
                mask = mask[:, ::SUBSAMPLING].contiguous()
            x = layer(x, mask, dropout)
        x = self.linear(x)
        return self.chain(x, mask), frames, self.xent(x, mask) if self.xent is not None and self.training else None

    def semi_orthogonal_weights(self) -> list[Tensor]:
        return [part.linear.weight for part in self.modules() if isinstance(part, ChainModel | TdnnfLayer | Head)]
