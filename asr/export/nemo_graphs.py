"""Writes the ONNX graphs of the layouts that sherpa-onnx has for NeMo's models. It binds their tensors by position."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.export.nemo_features import NemoFeatures
from asr.export.onnx_graphs import NEVER
from asr.export.tracing import write_graph
from asr.models.ctc import CtcModel
from asr.models.layers import frame_mask
from asr.models.transducer import Predictor, Transducer
from asr.search.ctc import penalise_blank
from asr.text.units import BLANK, UNKNOWN

_ROWS = {0: "N"}
_FEATURE_AXES = {"audio_signal": {0: "N", 2: "T"}, "length": _ROWS}


def with_blank_last(symbols: Sequence[str]) -> list[str]:
    """Return a transducer's tokens in the order of this layout."""
    return [*symbols[BLANK + 1 :], symbols[BLANK]]


def durations_of(model: Transducer) -> tuple[int, ...]:
    """Return the numbers of frames by which sherpa-onnx may move on after a token, or none for an ordinary RNN-T.

    A transducer that emits at most one token in a frame is to sherpa-onnx a TDT whose only duration is 1.
    """
    if model.joint.durations:
        return tuple(model.joint.durations)
    return (1,) if model.joint.monotonic else ()


class _Encoder(nn.Module):
    def __init__(self, model: Transducer, features: NemoFeatures) -> None:
        super().__init__()
        self.features = features
        self.model = model
        self.eval()

    def forward(self, audio_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        enc, frames, _ = self.model.encode(*self.features(audio_signal, length))
        return enc.transpose(1, 2), frames


class _Decoder(nn.Module):
    """Reads one token. The first state holds the whole state of any predictor, and the second is only passed on."""

    start: Tensor

    def __init__(self, predictor: Predictor, classes: int) -> None:
        super().__init__()
        self.predictor = predictor
        self.classes = classes
        self.eval()
        self.register_buffer("start", predictor.start(1, torch.device("cpu")).contiguous())

    def forward(
        self, targets: Tensor, target_length: Tensor, state: Tensor, spare_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        tokens = (targets[:, 0].long() + 1) % self.classes
        before = state.reshape(-1, *self.start.shape[1:]).to(self.start.dtype)
        advanced = self.predictor.advance(before, tokens).flatten(1)
        # sherpa-onnx passes blank only to begin a transcript.
        after = torch.where(tokens[:, None] == BLANK, self.start.flatten(1), advanced)
        output = self.predictor.output(after.reshape(-1, *self.start.shape[1:]))
        return output[:, :, None], target_length, after[None].float(), spare_state


class _Joiner(nn.Module):
    """Scores the tokens, with blank last, and then each duration from 0 to the longest."""

    duration_columns: Tensor

    def __init__(self, model: Transducer, blank_penalty: float) -> None:
        super().__init__()
        self.joint = model.joint
        self.emits_unknown = model.emits_unknown
        self.blank_penalty = blank_penalty
        durations = durations_of(model)
        # A duration that the model lacks takes the column that follows those of the others.
        steps = range(max(durations, default=-1) + 1)
        columns = [durations.index(step) if step in durations else len(durations) for step in steps]
        self.register_buffer("duration_columns", torch.tensor(columns, dtype=torch.int64))
        self.outputs = self.joint.classes + len(columns)
        self.eval()

    def forward(self, encoder_outputs: Tensor, decoder_outputs: Tensor) -> Tensor:
        logits = self.joint.logits(encoder_outputs[:, :, 0], decoder_outputs[:, :, 0])
        blank = logits[:, BLANK, None] - self.blank_penalty
        unknown = logits[:, UNKNOWN, None]
        if not self.emits_unknown:  # our search takes it for blank, and sherpa-onnx's would emit it
            blank = torch.maximum(blank, unknown)
            unknown = torch.full_like(unknown, NEVER)
        parts = [unknown, logits[:, UNKNOWN + 1 : self.joint.classes], blank]
        if len(self.duration_columns):
            durations = logits[:, self.joint.classes :] if self.joint.durations else torch.zeros_like(blank)
            parts.append(F.pad(durations, (0, 1), value=NEVER)[:, self.duration_columns])
        return torch.cat(parts, 1)[:, None, None]


class NemoCtcScores(nn.Module):
    """A CTC model's log-probabilities, with the blank penalty, for the features of NeMo's layout."""

    def __init__(self, model: CtcModel, features: NemoFeatures, blank_penalty: float) -> None:
        super().__init__()
        self.features = features
        self.model = model
        self.blank_penalty = blank_penalty
        self.eval()

    def forward(self, audio_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        logits, frames = self.model(*self.features(audio_signal, length))
        scores = penalise_blank(logits.log_softmax(2), self.blank_penalty)
        # sherpa-onnx counts the frames itself, so it also reads those that stand in for dropped silence.
        only_blank = torch.where(torch.arange(self.model.ctc_output.out_features) == BLANK, 0.0, NEVER)
        return torch.where(frame_mask(frames, scores) > 0, scores, only_blank), frames


def write_nemo_graphs(
    model: Transducer, features: NemoFeatures, blank_penalty: float, facts: Mapping[str, object], folder: Path
) -> None:
    """Write encoder.onnx, decoder.onnx and joiner.onnx to `folder`. Each gets `facts` among its metadata."""
    classes = model.joint.classes
    decoder = _Decoder(model.predictor, classes)
    joiner = _Joiner(model, blank_penalty)
    layout = {
        "model_type": "EncDecRNNTBPEModel",
        "vocab_size": classes - 1,
        "pred_rnn_layers": 1,
        "pred_hidden": decoder.start.numel(),
        "url": "tdt" if durations_of(model) else "",  # sherpa-onnx reads durations only if it finds this word here
    }
    axes = _FEATURE_AXES | {"outputs": {0: "N", 2: "T_out"}, "encoded_lengths": _ROWS}
    metadata = layout | _feature_facts(features) | {**facts}
    write_graph(_Encoder(model, features), _example(features), axes, metadata, folder / "encoder.onnx")

    tokens = torch.zeros(2, 1, dtype=torch.int32)
    states = torch.zeros(2, 1, 2, decoder.start.numel()).unbind()
    axes = {"targets": _ROWS, "target_length": _ROWS, "state": {1: "N"}, "spare_state": {1: "N"}}
    axes |= {"outputs": _ROWS, "prednet_lengths": _ROWS, "next_state": {1: "N"}, "next_spare_state": {1: "N"}}
    write_graph(decoder, (tokens, tokens[:, 0] + 1, *states), axes, facts, folder / "decoder.onnx")

    frames = torch.zeros(2, model.joint.output.in_features, 1)
    axes = {"encoder_outputs": _ROWS, "decoder_outputs": _ROWS, "outputs": _ROWS}
    write_graph(joiner, (frames, frames + 1), axes, facts, folder / "joiner.onnx", joiner.outputs)


def write_nemo_ctc_graph(scores: NemoCtcScores, facts: Mapping[str, object], path: Path) -> None:
    """Write the one graph of a CTC model. It gets `facts` among its metadata."""
    classes = scores.model.ctc_output.out_features
    layout = {"model_type": "EncDecCTCModelBPE", "vocab_size": classes}
    axes = _FEATURE_AXES | {"logprobs": {0: "N", 1: "T_out"}, "encoded_lengths": _ROWS}
    metadata = layout | _feature_facts(scores.features) | {**facts}
    write_graph(scores, _example(scores.features), axes, metadata, path, classes)


def _feature_facts(features: NemoFeatures) -> dict[str, object]:
    return {"feat_dim": features.bins, "normalize_type": ""}  # the graph normalises, once it has the model's filters


def _example(features: NemoFeatures) -> tuple[Tensor, Tensor]:
    return torch.zeros(2, features.bins, 50), torch.tensor([50, 31])
