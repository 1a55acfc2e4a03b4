"""Checks the exported graphs against torch, on shapes other than those that they were traced with.

Each function calls its graphs as sherpa-onnx does, and hands them torch's results to compare theirs with.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.data.batch import Padded
from asr.export.nemo_features import NemoFeatures
from asr.export.nemo_graphs import NemoCtcScores, durations_of
from asr.export.onnx_graphs import CtcScores
from asr.export.runtime import Graph
from asr.models.layers import frame_mask
from asr.models.transducer import Transducer
from asr.text.units import BLANK, UNKNOWN

_BATCHES = ((1,), (6,), (7,), (15,), (30,), (101,), (3001,), (64, 64), (33, 202, 15, 5, 120))  # frames of each clip
_STREAMS = ((1,), (3001,), (64, 64), (33, 202, 15, 5, 120))
_PADDING = -23.025851  # the value with which sherpa-onnx pads features
_NEMO_TRANSDUCER_PADDING = 0.0
_DIGITAL_SILENCE = -15.942385
_NEMO_TOKENS = 12  # the predictor reads this many, one after another

_Encoding = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@torch.no_grad()
def check_graphs(model: Transducer, bins: int, graphs: Sequence[Graph]) -> None:
    """Check the three graphs of an offline stateless transducer."""
    encoder, decoder, joiner = graphs
    generator = torch.Generator().manual_seed(0)
    for lengths in _BATCHES:
        clips = _random_clips(lengths, bins, _PADDING, generator)
        enc, frames = encoder(clips.values, clips.lengths)
        _compare_clips(encoder, enc, frames, lambda *inputs: model.encode(*inputs)[:2], clips)
        pred = _compare_stateless_predictor(model, decoder, enc.shape[1], generator)
        joiner.compare(joiner(enc[0], pred)[0], model.joint.logits(enc[0], pred))


@torch.no_grad()
def check_ctc_graph(scores: CtcScores, bins: int, graphs: Sequence[Graph]) -> None:
    """Check the graph of an offline CTC model."""
    (graph,) = graphs
    generator = torch.Generator().manual_seed(0)
    for lengths in _BATCHES:
        clips = _random_clips(lengths, bins, _PADDING, generator)
        outputs, frames = graph(clips.values, clips.lengths)
        _compare_clips(graph, outputs, frames, scores, clips)


@torch.no_grad()
def check_nemo_graphs(model: Transducer, features: NemoFeatures, blank_penalty: float, graphs: Sequence[Graph]) -> None:
    """Check the three graphs of a transducer in NeMo's layout."""
    encoder, decoder, joiner = graphs
    generator = torch.Generator().manual_seed(0)

    def in_torch(clip: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        return model.encode(*features(clip.transpose(1, 2), length))[:2]

    for lengths in _BATCHES:
        clips = _random_clips(lengths, features.bins, _NEMO_TRANSDUCER_PADDING, generator)
        enc, frames = encoder(clips.values.transpose(1, 2), clips.lengths)
        _compare_clips(encoder, enc.transpose(1, 2), frames, in_torch, clips)

    # Training's way through a whole transcript is the reference for the graph's way, token by token.
    tokens = torch.randint(1, model.joint.classes, (1, _NEMO_TOKENS), generator=generator)
    expected = model.predictor(model.predictor.contexts(tokens))[0]
    states = list(torch.zeros(2, 1, 1, int(encoder.metadata["pred_hidden"])))
    their_tokens = F.pad(tokens - 1, (1, 0), value=model.joint.classes - 1).int()
    for position, token in enumerate(their_tokens.split(1, 1)):
        pred, _, *states = decoder(token, torch.ones(1, dtype=torch.int32), *states)
        decoder.compare(pred[0, :, 0], expected[position])
        frame = enc[:1, :, position % enc.shape[2], None]
        logits = joiner(frame, pred)[0].flatten()
        _compare_nemo_logits(joiner, logits, model, model.joint.logits(frame[0, :, 0], pred[0, :, 0]), blank_penalty)


def _compare_nemo_logits(joiner: Graph, found: Tensor, model: Transducer, logits: Tensor, blank_penalty: float) -> None:
    """Compare the graph's scores with the model's `logits`, which have blank first and only the model's durations."""
    classes = model.joint.classes
    blank = logits[BLANK] - blank_penalty
    first = UNKNOWN
    if not model.emits_unknown:
        blank = torch.maximum(blank, logits[UNKNOWN])
        first = UNKNOWN + 1
    joiner.compare(found[first - 1 : classes], torch.cat([logits[first:classes], blank[None]]))
    if durations := durations_of(model):
        expected = logits[classes:] if model.joint.durations else torch.zeros(1)
        joiner.compare(found[classes:][list(durations)], expected)


@torch.no_grad()
def check_nemo_ctc_graph(scores: NemoCtcScores, graphs: Sequence[Graph]) -> None:
    """Check the graph of a CTC model in NeMo's layout."""
    (graph,) = graphs
    generator = torch.Generator().manual_seed(0)
    for lengths in _BATCHES:
        clips = _random_clips(lengths, scores.features.bins, _PADDING, generator)
        outputs, frames = graph(clips.values.transpose(1, 2), clips.lengths)
        _compare_clips(graph, outputs, frames, lambda clip, length: scores(clip.transpose(1, 2), length), clips)


@torch.no_grad()
def check_online_graphs(model: Transducer, bins: int, blank_penalty: float, graphs: Sequence[Graph]) -> None:
    """Check the three graphs of a streaming transducer, chunk by chunk, against torch on each whole clip."""
    encoder, decoder, joiner = graphs
    generator = torch.Generator().manual_seed(0)
    for lengths in _STREAMS:
        # Before the zeros, one more frame hears the end of each clip.
        heard = _random_clips(tuple(length + 1 for length in lengths), bins, _DIGITAL_SILENCE, generator)
        clips = Padded(heard.values, heard.lengths - 1)
        marked = _streamed(encoder, heard.values)
        enc, is_padding = marked[..., :-1], marked[..., -1]
        frames = (is_padding == 0).sum(1)
        _compare_clips(encoder, enc, frames, lambda *inputs: model.encode(*inputs)[:2], clips)
        count = int(frames[0])
        pred = _compare_stateless_predictor(model, decoder, count, generator)
        expected = model.joint.logits(enc[0, :count], pred)
        expected[:, BLANK] -= blank_penalty
        joiner.compare(joiner(marked[0, :count], pred)[0], expected)
        joiner.compare(joiner(marked[0, -1:], pred[:1])[0].argmax(1), torch.tensor([BLANK]))


def _streamed(encoder: Graph, features: Tensor) -> Tensor:
    """Return the graph's outputs for features (N, T, bins) that digital silence follows, for more than a chunk."""
    window, shift = int(encoder.metadata["T"]), int(encoder.metadata["decode_chunk_len"])
    features = F.pad(features, (0, 0, 0, window + shift), value=_DIGITAL_SILENCE)
    states = [torch.zeros(1, len(features), int(encoder.metadata[key])) for key in ("d_model", "rnn_hidden_size")]
    outputs = []
    for start in range(0, features.shape[1] - window + 1, shift):
        output, *states = encoder(features[:, start : start + window], *states)
        outputs.append(output)
    return torch.cat(outputs, 1)


def _random_clips(lengths: tuple[int, ...], bins: int, padding: float, generator: torch.Generator) -> Padded:
    clips = Padded.of([3 * torch.randn(length, bins, generator=generator) - 6 for length in lengths])
    return Padded(clips.values.masked_fill(frame_mask(clips.lengths, clips.values) == 0, padding), clips.lengths)


def _compare_clips(graph: Graph, outputs: Tensor, frames: Tensor, in_torch: _Encoding, clips: Padded) -> None:
    """Compare the graph's `outputs` (N, T, C) and their lengths for a batch with torch's for each clip alone."""
    for row, length in enumerate(clips.lengths.tolist()):
        alone, count = in_torch(clips.values[row, None, :length], clips.lengths[row, None])
        graph.compare(frames[row, None], count)
        graph.compare(outputs[row, : count[0]], alone[0, : count[0]])


def _compare_stateless_predictor(model: Transducer, decoder: Graph, rows: int, generator: torch.Generator) -> Tensor:
    """Compare the graph with torch on this many contexts, which include those at the start, and return the outputs."""
    tokens = torch.randint(1, model.joint.classes, (1, rows - 1), generator=generator)
    contexts = model.predictor.contexts(tokens)[0].contiguous()
    pred = model.predictor.output(contexts)
    decoder.compare(decoder(contexts)[0], pred)
    return pred
