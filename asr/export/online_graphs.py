"""Writes the ONNX graphs of a streaming transducer for sherpa-onnx's `OnlineRecognizer`.

They have the layout of its LSTM models, whose two states it passes from call to call without looking into them.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.export.onnx_graphs import NEVER, write_decoder
from asr.export.silent_frames import EDGE_FRAMES, frames_before_zeros
from asr.export.tracing import write_graph
from asr.features import FrontEndSettings
from asr.models.encoders.streaming import StreamingEncoder
from asr.models.layers import frame_mask
from asr.models.transducer import Transducer
from asr.text.units import BLANK


class _Step(nn.Module):
    """Encodes one chunk. The first state holds all of the encoder's tensors end to end, and the second is passed on.

    sherpa-onnx computes only whole chunks, so its callers end a stream with zeros. The step takes them for padding,
    and adds a channel to its output, which is 1 in the frames that are nothing else.
    """

    def __init__(self, encoder: StreamingEncoder, to_joint: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.to_joint = to_joint
        self.shapes = [tensor.shape[1:] for tensor in encoder.initial_state(1)]
        self.sizes = [shape.numel() for shape in self.shapes]
        self.eval()

    def forward(self, x: Tensor, state: Tensor, spare_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = state[0].split(self.sizes, 1)
        before = [part.reshape(x.shape[0], *shape) for part, shape in zip(parts, self.shapes, strict=True)]
        lengths = frames_before_zeros(x).clamp(max=self.encoder.step_frames)
        output, after = self.encoder.step(x[:, : self.encoder.step_frames], lengths, before)
        is_padding = 1 - frame_mask(self.encoder.output_lengths(lengths), output)
        next_state = torch.cat([tensor.flatten(1) for tensor in after], 1)
        return torch.cat([self.to_joint(output), is_padding], 2), next_state[None], spare_state


class _Joiner(nn.Module):
    """Scores the tokens, and leaves only blank to a frame that the step has marked as padding."""

    def __init__(self, model: Transducer, blank_penalty: float) -> None:
        super().__init__()
        self.joint = model.joint
        self.blank_penalty = blank_penalty
        self.eval()

    def forward(self, encoder_out: Tensor, decoder_out: Tensor) -> Tensor:
        logits = self.joint.logits(encoder_out[:, :-1], decoder_out)
        blank_bonus = -NEVER * encoder_out[:, -1:] - self.blank_penalty
        return logits + F.pad(blank_bonus, (BLANK, self.joint.classes - BLANK - 1))


def write_online_graphs(
    model: Transducer, features: FrontEndSettings, blank_penalty: float, origin: Mapping[str, str], folder: Path
) -> None:
    """Write encoder.onnx, decoder.onnx and joiner.onnx to `folder`. Each gets `origin` among its metadata."""
    encoder = model.encoder
    assert isinstance(encoder, StreamingEncoder)
    step = _Step(encoder, model.to_joint)
    window = encoder.step_frames + EDGE_FRAMES  # the step needs these to see whether the audio ends within its own
    facts = {
        "model_type": "lstm",
        "T": window,
        "decode_chunk_len": encoder.step_shift,
        "num_encoder_layers": 1,
        "d_model": sum(step.sizes),
        "rnn_hidden_size": 1,
        "sample_rate": features.sample_rate,
        "feature_dim": features.dimension,
        **origin,
    }
    rows = {0: "N"}
    state_rows = {1: "N"}
    axes = {"x": rows, "state": state_rows, "spare_state": state_rows}
    axes |= {"encoder_out": rows, "next_state": state_rows, "next_spare_state": state_rows}
    chunk = torch.zeros(2, window, features.dimension)
    states = torch.zeros(1, 2, sum(step.sizes)), torch.zeros(1, 2, 1)
    write_graph(step, (chunk, *states), axes, facts, folder / "encoder.onnx")

    write_decoder(model, origin, folder / "decoder.onnx")

    width = model.joint.output.in_features
    inputs = torch.zeros(2, width + 1), torch.ones(2, width)
    axes = {"encoder_out": rows, "decoder_out": rows, "logit": rows}
    joiner = _Joiner(model, blank_penalty)
    write_graph(joiner, inputs, axes, {"joiner_dim": width, **origin}, folder / "joiner.onnx", model.joint.classes)
