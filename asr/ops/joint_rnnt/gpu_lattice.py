"""Triton kernels that sum over the lattices' paths. Cell (b, t, u) has the index starts[b] + t * widths[b] + u."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import LOG_ZERO, block_size, log_add, warps
from asr.ops.joint_rnnt.topology import Topology
from asr.ops.transfer import to_device

# Paths visit each frame at least once, so a cell with this few visits adds 1/128 of a float32 rounding step.
NEGLIGIBLE = 2.0**-30


class Spans(NamedTuple):
    """A list of cells, frame after frame. Each tensor is (B, T).

    A frame has `counts` cells in the list, from u = `lows` on, and they end just before the list's index `ends`.
    """

    lows: Tensor
    counts: Tensor
    ends: Tensor

    @classmethod
    def of(cls, lows: Tensor, counts: Tensor) -> "Spans":
        """List the cells that `lows` and `counts` choose in each frame."""
        return cls(lows, counts, counts.view(-1).cumsum(0).view_as(counts))


class Lattices(NamedTuple):
    """The shapes of a batch's lattices, whose cells lie one after another without padding."""

    size: int  # at least the number of cells
    topology: Topology
    targets: Tensor
    frames: Tensor
    widths: Tensor  # labels + 1
    starts: Tensor  # the index of each utterance's first cell
    validity: Tensor  # 1, or NaN where a length or target was out of range
    everything: Spans  # all cells


def _count_cells(frames: Tensor, labels: Tensor, padded: int) -> int:
    # Counting from lengths on a GPU would wait for it, so there the padded count sizes the buffers and the grids.
    return int(frames.long() @ (labels.long() + 1)) if frames.is_cpu and labels.is_cpu else padded


@triton.jit
def _clamped(lengths: tl.tensor, inside: tl.tensor, low: int, high: int) -> tl.tensor:
    return tl.where(inside, tl.minimum(tl.maximum(tl.load(lengths, inside, 0).to(tl.int64), low), high), 0)


@triton.jit(
    do_not_specialize=["targets", "given_frames", "given_labels", "max_frames", "max_labels", "classes", "blank"]
)
def _pack(
    targets: tl.tensor, given_frames: tl.tensor, given_labels: tl.tensor,
    frames: tl.tensor, widths: tl.tensor, starts: tl.tensor, validity: tl.tensor,
    lows: tl.tensor, counts: tl.tensor, ends: tl.tensor,
    max_frames: int, max_labels: int, classes: int, blank: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program fills one utterance's part of `Lattices`. As torch ops, this would take some forty launches."""
    b = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BLOCK)
    start = b * 0
    for first in range(0, tl.program_id(0), BLOCK):
        other = first + lane
        sizes = _clamped(given_frames + other, other < b, 1, max_frames)
        start += tl.sum(sizes * (_clamped(given_labels + other, other < b, 0, max_labels) + 1), 0)
    length = _clamped(given_frames + b, b >= 0, 1, max_frames)
    labels = _clamped(given_labels + b, b >= 0, 0, max_labels)
    faults = ((length != tl.load(given_frames + b)) | (labels != tl.load(given_labels + b))).to(tl.int32)
    for first in range(0, max_labels, BLOCK):
        used = first + lane < labels
        target = tl.load(targets + b * max_labels + first + lane, used, 0).to(tl.int64)
        faults += tl.sum((used & ((target < 0) | (target >= classes) | (target == blank))).to(tl.int32), 0)
    for first in range(0, max_frames, BLOCK):
        t = first + lane
        tl.store(lows + b * max_frames + t, 0, t < max_frames)
        tl.store(counts + b * max_frames + t, tl.where(t < length, labels + 1, 0), t < max_frames)
        tl.store(ends + b * max_frames + t, start + tl.minimum(t + 1, length) * (labels + 1), t < max_frames)
    tl.store(frames + b, length)
    tl.store(widths + b, labels + 1)
    tl.store(starts + b, start)
    tl.store(validity + b, tl.where(faults == 0, 1.0, float("nan")))


def pack(enc: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, rows: int, topology: Topology) -> Lattices:
    """Lay out the batch's lattices, for an output layer of `rows` rows.

    Lengths out of range are clamped, so that no kernel reads out of bounds.
    """
    batch, max_frames, _ = enc.shape
    max_labels = targets.shape[1]
    size = _count_cells(frames, labels, batch * max_frames * (max_labels + 1))
    given = [to_device(x, enc.device).contiguous() for x in (targets, frames, labels)]
    frames, widths, starts = (enc.new_empty(batch, dtype=torch.int64) for _ in range(3))
    validity = enc.new_empty(batch, dtype=torch.float32)
    everything = Spans(*(starts.new_empty(batch, max_frames) for _ in range(3)))
    _pack[batch,](
        *given, frames, widths, starts, validity, *everything, max_frames, max_labels,
        topology.tokens(rows), topology.blank, BLOCK=256,
    )  # fmt: skip
    return Lattices(size, topology, given[0], frames, widths, starts, validity, everything)


@triton.jit
def _arcs(blank: tl.tensor, label: tl.tensor, cell: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(blank + cell, inside, LOG_ZERO), tl.load(label + cell, inside, LOG_ZERO)


@triton.jit
def _forward_backward(
    blank: tl.tensor, label: tl.tensor, starts: tl.tensor, frames: tl.tensor, widths: tl.tensor, validity: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, losses: tl.tensor, MONOTONIC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one utterance in one direction. On the way back, t and u count from the end.

    Every arc leads from one front of cells to the next: a frame in a monotonic lattice, or else a diagonal.
    """
    b = tl.program_id(0)
    backward = tl.program_id(1)
    length = tl.load(frames + b)
    width = tl.load(widths + b)
    u = tl.arange(0, BLOCK)
    direction = 1 - 2 * backward
    lag = 0 if MONOTONIC else 1
    t = -lag * u
    cell = tl.load(starts + b) + backward * (length * width - 1) + direction * (t * width + u)
    front = tl.where(u == 0, 0.0, LOG_ZERO)
    next_stay, next_gain = _arcs(blank, label, cell, (u < width) & (t == 0))
    for _ in range((length + lag * (width - 1)).to(tl.int32)):
        # The arcs are loaded a step ahead, to hide the wait for memory
        stay = next_stay
        gain = next_gain
        next_stay, next_gain = _arcs(blank, label, cell + direction * width, (u < width) & (t >= -1) & (t + 1 < length))
        inside = (u < width) & (t >= 0) & (t < length)
        tl.store(alpha + cell, front, inside & (backward == 0))
        moved = tl.gather(tl.where(backward == 0, front + gain, front), tl.maximum(u - 1, 0), 0)
        front = log_add(front + stay, tl.where(u > 0, tl.where(backward == 0, moved, moved + gain), LOG_ZERO))
        tl.store(beta + cell, front, inside & (backward == 1))
        t += 1
        cell += direction * width
    loss = -tl.sum(tl.where(u == width - 1, front, 0.0), 0)
    if MONOTONIC:
        loss = tl.where(width - 1 > length, float("inf"), loss)
    tl.store(losses + b, loss * tl.load(validity + b), backward == 1)


def forward_backward(blank: Tensor, label: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's alpha and beta, and each utterance's loss."""
    alpha = torch.empty_like(blank)
    beta = torch.empty_like(blank)
    losses = torch.empty_like(lattices.validity)
    block = block_size(lattices.targets.shape[1] + 1)
    _forward_backward[len(losses), 2](
        blank, label, lattices.starts, lattices.frames, lattices.widths, lattices.validity, alpha, beta, losses,
        MONOTONIC=lattices.topology.monotonic, BLOCK=block, num_warps=min(16, block // 32),
    )  # fmt: skip
    return alpha, beta, losses


@triton.jit
def store_span(
    low_out: tl.tensor, count_out: tl.tensor, u: tl.tensor, visits: tl.tensor, inside: tl.tensor, negligible: float,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store a frame's span, which reaches from its first to its last cell that paths visit more than negligibly."""
    visited = tl.where(visits < negligible, 0, inside.to(tl.int32)) != 0  # a NaN counts as visited
    low = tl.min(tl.where(visited, u, BLOCK))
    tl.store(low_out, low)
    tl.store(count_out, tl.maximum(tl.max(tl.where(visited, u + 1, 0)) - low, 0))


@triton.jit(do_not_specialize=["grad_loss", "max_frames"])
def _arc_gradients(
    blank: tl.tensor, label: tl.tensor, alpha: tl.tensor, beta: tl.tensor, grad_loss: tl.tensor,
    starts: tl.tensor, frames: tl.tensor, widths: tl.tensor, validity: tl.tensor, max_frames: int, negligible: float,
    by_blank: tl.tensor, by_label: tl.tensor, lows: tl.tensor, counts: tl.tensor,
    MONOTONIC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one frame of one utterance."""
    frame = tl.program_id(0)
    b = frame // max_frames
    t = frame % max_frames
    start = tl.load(starts + b)
    length = tl.load(frames + b)
    width = tl.load(widths + b)
    u = tl.arange(0, BLOCK)
    cell = start + t * width + u
    inside = (u < width) & (t < length)
    goes_on = t + 1 < length
    if MONOTONIC:
        inside &= width - 1 <= length  # or else there is no path
    has_label = inside & (u < width - 1)
    after_blank = tl.load(beta + cell + width, inside & goes_on, LOG_ZERO)
    after_blank = tl.where((t + 1 == length) & (u == width - 1), 0.0, after_blank)
    if MONOTONIC:
        after_label = tl.load(beta + cell + width + 1, has_label & goes_on, LOG_ZERO)
        after_label = tl.where((t + 1 == length) & (u == width - 2), 0.0, after_label)
    else:
        after_label = tl.load(beta + cell + 1, has_label, LOG_ZERO)
    before = tl.load(alpha + cell, inside, LOG_ZERO) - tl.load(beta + start)
    stay, gain = _arcs(blank, label, cell, inside)
    factor = tl.load(grad_loss + b) * tl.load(validity + b)
    blank_posterior = tl.exp(before + stay + after_blank)
    label_posterior = tl.exp(before + gain + after_label)
    tl.store(by_blank + cell, blank_posterior * factor, inside)
    tl.store(by_label + cell, label_posterior * factor, inside)
    store_span(lows + frame, counts + frame, u, blank_posterior + label_posterior, inside, negligible, BLOCK)


def arc_gradients(
    blank: Tensor, label: Tensor, alpha: Tensor, beta: Tensor, grad_loss: Tensor, lattices: Lattices
) -> tuple[Tensor, Tensor, Spans]:
    """Return the probabilities that a path leaves each cell by its blank and by its label, both times `grad_loss`.

    The third result lists the cells that paths visit more than negligibly.
    """
    by_blank = torch.empty_like(blank)
    by_label = torch.empty_like(blank)
    lows, counts = (torch.empty_like(lattices.everything.counts) for _ in range(2))
    block = block_size(lattices.targets.shape[1] + 1)
    _arc_gradients[counts.numel(),](
        blank, label, alpha, beta, grad_loss, lattices.starts, lattices.frames, lattices.widths, lattices.validity,
        counts.shape[1], NEGLIGIBLE, by_blank, by_label, lows, counts,
        MONOTONIC=lattices.topology.monotonic, BLOCK=block, num_warps=warps(block),
    )  # fmt: skip
    return by_blank, by_label, Spans.of(lows, counts)
