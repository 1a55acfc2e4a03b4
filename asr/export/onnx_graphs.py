"""Writes the ONNX graphs of sherpa-onnx's offline models. sherpa-onnx binds their tensors by position."""

import io
import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr import __version__
from asr.errors import UserError
from asr.export.silent_frames import without_silent_frames
from asr.features import FrontEndSettings
from asr.models.ctc import CtcModel
from asr.models.transducer import Transducer
from asr.search.ctc import penalise_blank

FORMAT = 1
_OPSET = 17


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
        return self.model.encode(*_model_input(x, x_lens, self.cuts_silence))[:2]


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
        logits, frames = self.model(*_model_input(x, x_lens, self.cuts_silence))
        return penalise_blank(logits.log_softmax(2), self.blank_penalty), frames


def _model_input(features: Tensor, lengths: Tensor, cuts_silence: bool) -> tuple[Tensor, Tensor]:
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
    _write(scores, (torch.zeros(2, 50, bins), torch.tensor([50, 31])), axes, facts, path)
    # sherpa-onnx reads the number of tokens from the output's shape, where tracing may have left it open.
    graph = onnx.load(path)
    graph.graph.output[0].type.tensor_type.shape.dim[2].dim_value = scores.model.ctc_output.out_features
    onnx.save(graph, path)


def write_graphs(model: Transducer, features: FrontEndSettings, origin: Mapping[str, str], folder: Path) -> None:
    """Write encoder.onnx, decoder.onnx and joiner.onnx to `folder`. Each gets `origin` among its metadata."""
    bins = features.dimension
    start = model.predictor.start(2, torch.device("cpu"))
    output = model.joint.output
    rows = {0: "N"}
    frames = torch.zeros(2, output.in_features)
    _write(
        _Encoder(model, features.outside_corpus().cuts_silence),
        (torch.zeros(2, 50, bins), torch.tensor([50, 31])),
        {"x": {0: "N", 1: "T"}, "x_lens": rows, "encoder_out": {0: "N", 1: "T_out"}, "encoder_out_lens": rows},
        # sherpa-onnx runs all offline stateless transducers alike, but knows them only by icefall's names.
        {"model_type": "zipformer2", "sample_rate": features.sample_rate, "feature_dim": bins, **origin},
        folder / "encoder.onnx",
    )
    sizes = {"vocab_size": output.out_features, "context_size": start.shape[1], **origin}
    _write(_Decoder(model), (start,), {"y": rows, "decoder_out": rows}, sizes, folder / "decoder.onnx")
    axes = {"encoder_out": rows, "decoder_out": rows, "logit": rows}
    sizes = {"joiner_dim": output.in_features, **origin}
    _write(_Joiner(model), (frames, frames + 1), axes, sizes, folder / "joiner.onnx")


def _write(
    part: nn.Module,
    inputs: tuple[Tensor, ...],
    axes: dict[str, dict[int, str]],
    metadata: Mapping[str, object],
    path: Path,
) -> None:
    """Trace and save one graph. `axes` names the inputs and then the outputs, each with its dynamic dimensions."""
    names = list(axes)
    traced = io.BytesIO()
    try:
        # Tracing needs no onnxscript and takes a second. check.py catches what a trace can get wrong.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                part, inputs, traced, input_names=names[: len(inputs)], output_names=names[len(inputs) :],  # type: ignore[arg-type]
                dynamic_axes=axes, opset_version=_OPSET, dynamo=False,
            )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"the {path.stem} uses something that ONNX lacks: {reason}") from None
    graph = onnx.load_from_string(traced.getvalue())
    metadata = {**metadata} | {"version": FORMAT, "comment": f"written by asr {__version__}"}
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
    onnx.checker.check_model(graph)
    onnx.save(graph, path)
