"""Writes the ONNX graphs of sherpa-onnx's offline models. sherpa-onnx binds their tensors by position."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.export.silent_frames import without_silent_frames
from asr.export.tracing import write_graph
from asr.features import FrontEndSettings
from asr.models.ctc import CtcModel
from asr.models.transducer import Transducer
from asr.search.ctc import penalise_blank

NEVER = -1e4  # the score of an output that no search may choose


class _Part(nn.Module):
    def __init__(self, model: Transducer) -> None:
        super().__init__()
        self.model = model
        self.eval()  # afterwards, the exporter puts every submodule into this module's mode


class _Encoder(_Part):
    def __init__(self, model: Transducer, cuts_silence: bool) -> None:
        super().__init__(model)
        self.cuts_silence = cuts_silence

    def forward(self, x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.encode(*model_input(x, x_lens, self.cuts_silence))[:2]


class _Decoder(_Part):
    def forward(self, y: Tensor) -> Tensor:
        return self.model.predictor.output(y)


class _Joiner(_Part):
    def forward(self, encoder_out: Tensor, decoder_out: Tensor) -> Tensor:
        return self.model.joint.logits(encoder_out, decoder_out)


class CtcScores(nn.Module):
    """A CTC model's log-probabilities. They include the blank penalty, for which sherpa-onnx has no setting."""

    def __init__(self, model: CtcModel, blank_penalty: float, cuts_silence: bool) -> None:
        super().__init__()
        self.model = model
        self.blank_penalty = blank_penalty
        self.cuts_silence = cuts_silence
        self.eval()

    def forward(self, x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        logits, frames = self.model(*model_input(x, x_lens, self.cuts_silence))
        return penalise_blank(logits.log_softmax(2), self.blank_penalty), frames


def model_input(features: Tensor, lengths: Tensor, cuts_silence: bool) -> tuple[Tensor, Tensor]:
    """Return the features (N, T, bins) and lengths that an offline model gets, given those of sherpa-onnx."""
    # One more frame of padding, since convolutions fail on the empty input of a clip under 5 ms.
    features = F.pad(features, (0, 0, 0, 1))
    return without_silent_frames(features, lengths) if cuts_silence else (features, lengths)


def write_ctc_graph(scores: CtcScores, sample_rate: int, bins: int, origin: Mapping[str, str], path: Path) -> None:
    """Write the one graph of a CTC model. It gets `origin` among its metadata."""
    rows = {0: "N"}
    axes = {"x": {0: "N", 1: "T"}, "x_lens": rows, "log_probs": {0: "N", 1: "T_out"}, "log_probs_len": rows}
    facts = {
        "model_type": "zipformer2_ctc",  # sherpa-onnx knows this layout only by icefall's name
        "subsampling_factor": scores.model.encoder.subsampling,
        "sample_rate": sample_rate,
        "feature_dim": bins,
        **origin,
    }
    example = torch.zeros(2, 50, bins), torch.tensor([50, 31])
    write_graph(scores, example, axes, facts, path, scores.model.ctc_output.out_features)


def write_graphs(model: Transducer, features: FrontEndSettings, origin: Mapping[str, str], folder: Path) -> None:
    """Write encoder.onnx, decoder.onnx and joiner.onnx to `folder`. Each gets `origin` among its metadata."""
    bins = features.dimension
    output = model.joint.output
    rows = {0: "N"}
    frames = torch.zeros(2, output.in_features)
    write_graph(
        _Encoder(model, features.outside_corpus().cuts_silence),
        (torch.zeros(2, 50, bins), torch.tensor([50, 31])),
        {"x": {0: "N", 1: "T"}, "x_lens": rows, "encoder_out": {0: "N", 1: "T_out"}, "encoder_out_lens": rows},
        # sherpa-onnx runs all offline stateless transducers alike, but knows them only by icefall's names.
        {"model_type": "zipformer2", "sample_rate": features.sample_rate, "feature_dim": bins, **origin},
        folder / "encoder.onnx",
    )
    write_decoder(model, origin, folder / "decoder.onnx")
    axes = {"encoder_out": rows, "decoder_out": rows, "logit": rows}
    sizes = {"joiner_dim": output.in_features, **origin}
    write_graph(_Joiner(model), (frames, frames + 1), axes, sizes, folder / "joiner.onnx")


def write_decoder(model: Transducer, origin: Mapping[str, str], path: Path) -> None:
    """Write the graph of a stateless predictor. It gets `origin` among its metadata."""
    start = model.predictor.start(2, torch.device("cpu"))
    sizes = {"vocab_size": model.joint.classes, "context_size": start.shape[1], **origin}
    write_graph(_Decoder(model), (start,), {"y": {0: "N"}, "decoder_out": {0: "N"}}, sizes, path)
