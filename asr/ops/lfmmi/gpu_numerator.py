"""The numerator in Triton: one program for each utterance and direction, with logarithms kept in float64."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import LOG_ZERO, block_size
from asr.ops.lfmmi.graph import GraphBatch

_DEPTH = 4  # arcs of a state that are read together


@triton.jit
def _through(
    scores: tl.tensor, emit: tl.tensor, neighbour: tl.tensor, pdf: tl.tensor, weight: tl.tensor,
    arc: tl.tensor, inside: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The score of the paths that go through each arc to or from its far end, and the arc's pdf."""
    gain, label = tl.load(weight + arc, inside, LOG_ZERO), tl.load(pdf + arc, inside, 0)
    far = tl.load(scores + tl.load(neighbour + arc, inside, 0)) + tl.load(emit + label).to(tl.float64)
    return tl.where(gain > LOG_ZERO, far + gain.to(tl.float64), LOG_ZERO), label


@triton.jit(do_not_specialize=["max_frames", "pdfs", "degree", "states"])
def _path_scores(
    outputs: tl.tensor, frames: tl.tensor, neighbour: tl.tensor, pdf: tl.tensor, weight: tl.tensor, scores: tl.tensor,
    max_frames: int, pdfs: int, degree: int, states: int, DEPTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fill alpha from its first row, or beta from the row of the utterance's last frame."""
    b, backward = tl.program_id(0).to(tl.int64), tl.program_id(1)
    side, length = backward * tl.num_programs(0) + b, tl.load(frames + b).to(tl.int32)
    own = scores + side * (max_frames + 1) * states
    for step in range(length):
        t = (step + backward * (length - 1 - 2 * step)).to(tl.int64)
        emit = outputs + (b * max_frames + t) * pdfs
        for first in range(0, states, BLOCK):
            state = first + tl.arange(0, BLOCK)
            peak, total = tl.full((BLOCK,), LOG_ZERO, tl.float64), tl.zeros((BLOCK,), tl.float32)
            for depth in range(0, degree, DEPTH):
                k = depth + tl.arange(0, DEPTH)[:, None]
                arc, inside = (side * degree + k) * states + state[None, :], (k < degree) & (state[None, :] < states)
                x, _ = _through(own + (t + backward) * states, emit, neighbour, pdf, weight, arc, inside)
                higher = tl.maximum(peak, tl.max(x, 0))
                total *= tl.exp((peak - higher).to(tl.float32))
                total += tl.sum(tl.exp((x - higher[None, :]).to(tl.float32)), 0)
                peak = higher
            result = peak + tl.log(tl.where(total == 0, 1.0, total)).to(tl.float64)
            tl.store(own + (t + 1 - backward) * states + state, result, state < states)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["max_frames", "pdfs", "degree", "states"])
def _arc_posteriors(
    outputs: tl.tensor, frames: tl.tensor, neighbour: tl.tensor, pdf: tl.tensor, weight: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, totals: tl.tensor, out: tl.tensor,
    max_frames: int, pdfs: int, degree: int, states: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    frame = tl.program_id(0).to(tl.int64)
    b = frame // max_frames
    if frame % max_frames < tl.load(frames + b):
        row, emit = (frame + b) * states, outputs + frame * pdfs
        for first in range(0, degree * states, BLOCK):
            arc = first + tl.arange(0, BLOCK)
            inside = arc < degree * states
            x, label = _through(alpha + row, emit, neighbour, pdf, weight, b * degree * states + arc, inside)
            share = tl.exp((x + tl.load(beta + row + states + arc % states) - tl.load(totals + b)).to(tl.float32))
            tl.atomic_add(out + frame * pdfs + label, share, inside & ~(share < 1e-20), sem="relaxed")


def numerator(outputs: Tensor, frames: Tensor, batch: GraphBatch) -> tuple[Tensor, Tensor]:
    if outputs.dtype != torch.float32:
        raise ValueError("LF-MMI has no float64 kernel on a GPU: use float32, or the CPU")
    (count, max_frames, pdfs), (*arcs, ends) = outputs.shape, batch.tables
    degree, states = arcs[0].shape[2:]
    initial, final = ends.double().clamp(min=LOG_ZERO.value)
    scores, last = initial.new_empty(2, count, max_frames + 1, states), frames[:, None, None].expand(-1, 1, states)
    scores[0, :, 0] = initial
    scores[1].scatter_(1, last, final[:, None])
    sizes, block = (max_frames, pdfs, degree, states), max(128, block_size(states, 512))
    _path_scores[count, 2](outputs, frames, *arcs, scores, *sizes, DEPTH=_DEPTH, BLOCK=block, num_warps=block // 32)
    totals = (scores[0].gather(1, last)[:, 0] + final).logsumexp(1)
    no_path, posteriors = totals < LOG_ZERO.value / 2, torch.zeros_like(outputs)
    _arc_posteriors[count * max_frames,](
        outputs, frames.masked_fill(no_path, 0), *arcs, *scores, totals, posteriors, *sizes, BLOCK=512
    )
    return totals.masked_fill(no_path, -torch.inf), posteriors
