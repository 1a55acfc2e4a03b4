"""The numerator in Triton, with logarithms kept in float64. Results repeat bit for bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import LOG_ZERO, PROBABILITY_UNIT, add_probabilities, block_size
from asr.ops.lfmmi.graph import GraphBatch

_DEPTH = 4  # arcs of a state that are read together


@triton.jit
def _through(
    scores: tl.tensor, emit: tl.tensor, neighbour: tl.tensor, pdf: tl.tensor, weight: tl.tensor,
    arc: tl.tensor, inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the score of the paths that go through each arc to or from its far end, and the arc's pdf."""
    gain = tl.load(weight + arc, inside, LOG_ZERO)
    label = tl.load(pdf + arc, inside, 0)
    far = tl.load(scores + tl.load(neighbour + arc, inside, 0)) + tl.load(emit + label).to(tl.float64)
    return tl.where(gain > LOG_ZERO, far + gain.to(tl.float64), LOG_ZERO), label


@triton.jit(do_not_specialize=["max_frames", "pdfs", "degree", "states"])
def _path_scores(
    outputs: tl.tensor, frames: tl.tensor, neighbour: tl.tensor, pdf: tl.tensor, weight: tl.tensor, scores: tl.tensor,
    max_frames: int, pdfs: int, degree: int, states: int, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program fills one utterance's alpha from the first row, or its beta from the row of its last frame."""
    b = tl.program_id(0).to(tl.int64)
    backward = tl.program_id(1)
    side = backward * tl.num_programs(0) + b
    length = tl.load(frames + b).to(tl.int32)
    own = scores + side * (max_frames + 1) * states
    for step in range(length):
        t = (step + backward * (length - 1 - 2 * step)).to(tl.int64)
        emit = outputs + (b * max_frames + t) * pdfs
        for first in range(0, states, BLOCK):
            state = first + tl.arange(0, BLOCK)
            peak = tl.full((BLOCK,), LOG_ZERO, tl.float64)
            total = tl.zeros((BLOCK,), tl.float32)
            for depth in range(0, degree, DEPTH):
                k = depth + tl.arange(0, DEPTH)[:, None]
                arc = (side * degree + k) * states + state[None, :]
                inside = (k < degree) & (state[None, :] < states)
                score, _ = _through(own + (t + backward) * states, emit, neighbour, pdf, weight, arc, inside)
                higher = tl.maximum(peak, tl.max(score, 0))
                total *= tl.exp((peak - higher).to(tl.float32))
                total += tl.sum(tl.exp((score - higher[None, :]).to(tl.float32)), 0)
                peak = higher
            result = peak + tl.log(tl.where(total == 0, 1.0, total)).to(tl.float64)
            tl.store(own + (t + 1 - backward) * states + state, result, state < states)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["max_frames", "pdfs", "degree", "states"])
def _arc_posteriors(
    outputs: tl.tensor, frames: tl.tensor, neighbour: tl.tensor, pdf: tl.tensor, weight: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, totals: tl.tensor, counts: tl.tensor,
    max_frames: int, pdfs: int, degree: int, states: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one frame of one utterance, and adds each arc's posterior to the count of its pdf."""
    frame = tl.program_id(0).to(tl.int64)
    b = frame // max_frames
    if frame % max_frames < tl.load(frames + b):
        row = (frame + b) * states
        emit = outputs + frame * pdfs
        for first in range(0, degree * states, BLOCK):
            arc = first + tl.arange(0, BLOCK)
            inside = arc < degree * states
            before, label = _through(alpha + row, emit, neighbour, pdf, weight, b * degree * states + arc, inside)
            after = tl.load(beta + row + states + arc % states)
            posterior = tl.exp((before + after - tl.load(totals + b)).to(tl.float32))
            add_probabilities(counts + frame * pdfs + label, posterior, inside)


def numerator(outputs: Tensor, frames: Tensor, batch: GraphBatch) -> tuple[Tensor, Tensor]:
    """Return the (B) log-likelihoods and the (B, T, pdfs) posteriors."""
    if outputs.dtype != torch.float32:
        raise ValueError("LF-MMI has no float64 kernel on a GPU: use float32, or the CPU")
    utterances, max_frames, pdfs = outputs.shape
    *arcs, ends = batch.tables
    degree, states = arcs[0].shape[2:]
    sizes = max_frames, pdfs, degree, states
    initial, final = ends.double().clamp(min=LOG_ZERO.value)
    last_row = frames[:, None, None].expand(-1, 1, states)

    scores = initial.new_empty(2, utterances, max_frames + 1, states)
    alpha, beta = scores
    alpha[:, 0] = initial
    beta.scatter_(1, last_row, final[:, None])
    block = max(128, block_size(states, 512))
    _path_scores[utterances, 2](
        outputs, frames, *arcs, scores, *sizes, DEPTH=_DEPTH, BLOCK=block, num_warps=block // 32
    )
    totals = (alpha.gather(1, last_row)[:, 0] + final).logsumexp(1)
    no_path = totals < LOG_ZERO.value / 2

    counts = torch.zeros_like(outputs, dtype=torch.int32)
    _arc_posteriors[utterances * max_frames,](
        outputs, frames.masked_fill(no_path, 0), *arcs, alpha, beta, totals, counts, *sizes, BLOCK=512
    )
    unit = torch.where(totals < torch.inf, PROBABILITY_UNIT.value, torch.nan)  # the counts cannot hold a NaN
    return totals.masked_fill(no_path, -torch.inf), counts * unit[:, None, None]
