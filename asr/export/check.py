"""Checks the exported graphs against torch, on shapes other than those that they were traced with."""

from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from asr.data.batch import Padded
from asr.errors import UserError
from asr.export.onnx_graphs import CtcScores
from asr.models.layers import frame_mask
from asr.models.transducer import Transducer

TOLERANCE = 1e-3  # as a fraction of the largest value; rounding errors are about a thousandth of that
_BATCHES = ((1,), (6,), (7,), (15,), (30,), (101,), (3001,), (64, 64), (33, 202, 15, 5, 120))  # frames of each clip
_PADDING = -23.025851  # the value with which sherpa-onnx pads features


class _Graph:
    """An exported graph in ONNX Runtime. `worst` is the largest difference from torch that it has shown."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # fatal errors only, since any other is raised and reported here
        self._name = path.name
        self.worst = 0.0
        self._session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self._shape = tuple(inputs[0].shape)
        feed = {slot.name: value.numpy() for slot, value in zip(self._session.get_inputs(), inputs, strict=False)}
        try:
            return [torch.from_numpy(output) for output in self._session.run(None, feed)]
        except Exception as error:  # onnxruntime's errors have no other base in common
            raise self._error(f"fails ({str(error).splitlines()[0]})") from None

    def compare(self, found: Tensor, expected: Tensor) -> None:
        """Raise `UserError` unless the graph's output `found` is within the tolerance of torch's."""
        if found.shape != expected.shape:
            raise self._error(f"gives the shape {tuple(found.shape)} for torch's {tuple(expected.shape)}")
        if found.numel():
            difference = float((found - expected).abs().max() / expected.abs().max().clamp(min=1))
            tolerance = TOLERANCE if expected.is_floating_point() else 0
            if not difference <= tolerance:  # NaN fails too
                raise self._error(f"differs from torch by {difference:.2g} of the largest value")
            self.worst = max(self.worst, difference)

    def _error(self, fault: str) -> UserError:
        return UserError(
            f"{self._name} {fault} on an input of shape {self._shape}, so nothing was exported. "
            "An encoder of your own must not branch on its input's size, nor let padding reach its result."
        )


@torch.no_grad()
def check_graphs(model: Transducer, bins: int, folder: Path) -> float:
    """Compare the graphs in `folder` with the model, and return the largest difference relative to the largest value.

    Raises `UserError` if a graph fails, or differs by more than `TOLERANCE`.
    """
    encoder, decoder, joiner = (_Graph(folder / f"{name}.onnx") for name in ("encoder", "decoder", "joiner"))
    generator = torch.Generator().manual_seed(0)
    for lengths in _BATCHES:
        enc = _compare_on_batch(encoder, lambda *inputs: model.encode(*inputs)[:2], lengths, bins, generator)
        tokens = torch.randint(1, model.joint.output.out_features, (1, enc.shape[1] - 1), generator=generator)
        contexts = model.predictor.contexts(tokens)[0].contiguous()  # these include the contexts at the start
        pred = model.predictor.output(contexts)
        decoder.compare(decoder(contexts)[0], pred)
        joiner.compare(joiner(enc[0], pred)[0], model.joint.logits(enc[0], pred))
    return max(encoder.worst, decoder.worst, joiner.worst)


@torch.no_grad()
def check_ctc_graph(scores: CtcScores, bins: int, path: Path) -> float:
    """Compare the graph of a CTC model with torch, as `check_graphs` does for a transducer."""
    graph = _Graph(path)
    generator = torch.Generator().manual_seed(0)
    for lengths in _BATCHES:
        _compare_on_batch(graph, scores, lengths, bins, generator)
    return graph.worst


def _compare_on_batch(
    graph: _Graph,
    in_torch: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    lengths: tuple[int, ...],
    bins: int,
    generator: torch.Generator,
) -> Tensor:
    """Compare the graph's output for a batch of random clips with torch's for each clip alone, and return it."""
    clips = Padded.of([3 * torch.randn(length, bins, generator=generator) - 6 for length in lengths])
    padded = clips.values.masked_fill(frame_mask(clips.lengths, clips.values) == 0, _PADDING)
    outputs, frames = graph(padded, clips.lengths)
    for row, length in enumerate(lengths):
        alone, count = in_torch(clips.values[row, None, :length], clips.lengths[row, None])
        graph.compare(frames[row, None], count)
        graph.compare(outputs[row, : count[0]], alone[0, : count[0]])
    return outputs
