"""Triton kernels that sum over the lattices' paths. Cell (b, t, u) has the index starts[b] + t * widths[b] + u."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import LOG_ZERO, block_size, log_add, warps
from asr.ops.transfer import to_device

# Paths visit each frame at least once, so a cell with this few visits is 1/128 of a float32 rounding step there.
NEGLIGIBLE = 2.0**-30


class Spans(NamedTuple):
    """A list of cells: of frame (b, t), the `counts` cells from u = `lows` on. They come just before `ends`."""

    lows: Tensor
    counts: Tensor
    ends: Tensor


class Lattices(NamedTuple):
    size: int  # at least the number of cells
    monotonic: bool  # a label also moves on to the next frame
    targets: Tensor
    frames: Tensor
    widths: Tensor  # labels + 1
    starts: Tensor
    everything: Spans


def _spans(lows: Tensor, counts: Tensor) -> Spans:
    return Spans(lows, counts, counts.view(-1).cumsum(0).view_as(counts))


def _count_cells(frames: Tensor, labels: Tensor, padded: int) -> int:
    # Counting from lengths on a GPU would wait for it, so there the padded count sizes the buffers and the grids.
    return int((frames * (labels + 1)).sum()) if frames.device.type == labels.device.type == "cpu" else padded


def pack(targets: Tensor, frames: Tensor, labels: Tensor, max_frames: int, monotonic: bool) -> Lattices:
    device = targets.device
    size = _count_cells(frames, labels, len(targets) * max_frames * (targets.shape[1] + 1))
    frames, widths = to_device(frames, device), to_device(labels + 1, device)
    counts = (torch.arange(max_frames, device=device) < frames[:, None]) * widths[:, None]
    everything = _spans(torch.zeros_like(counts), counts)
    return Lattices(size, monotonic, targets, frames, widths, everything.ends[:, 0] - widths, everything)


@triton.jit
def _compose(gain_1: tl.tensor, sum_1: tl.tensor, gain_2: tl.tensor, sum_2: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Chain two maps x -> log_add(x + gain, sum)."""
    return gain_1 + gain_2, log_add(sum_1 + gain_2, sum_2)


@triton.jit
def _arcs(
    blank: tl.tensor, label: tl.tensor, cell: tl.tensor, inside: tl.tensor, has_label: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(blank + cell, inside, 0), tl.load(label + cell, inside & has_label, 0)


@triton.jit
def _forward_backward(
    blank: tl.tensor, label: tl.tensor, starts: tl.tensor, frames: tl.tensor, widths: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, MONOTONIC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program an utterance and direction. A frame's row stays in registers."""
    b, backward = tl.program_id(0), tl.program_id(1)
    length, width = tl.load(frames + b).to(tl.int32), tl.load(widths + b)
    u, direction = tl.arange(0, BLOCK), 1 - 2 * backward
    inside = u < width
    cell = tl.load(starts + b) + backward * (length * width - 1) + direction * u
    label += backward - 1  # the label into a cell on the way forward, and out of it on the way back
    row = tl.where(u == 0, 0.0, LOG_ZERO)
    next_stay, next_gain = _arcs(blank, label, cell, inside, u > 0)
    for t in range(length):
        stay, gain = next_stay, next_gain  # loaded a frame ahead, to hide the wait for memory
        next_stay, next_gain = _arcs(blank, label, cell + direction * width, inside & (t + 1 < length), u > 0)
        if MONOTONIC:  # every arc leads to the next frame
            shifted = tl.where(u > 0, tl.gather(row, tl.maximum(u - 1, 0), 0), LOG_ZERO)
            before, row = row, log_add(row + stay, shifted + gain)
        else:
            _, before = tl.associative_scan((gain, tl.where(backward == 1, row + stay, row)), 0, _compose)
            row = tl.where(backward == 1, before, before + stay)
        tl.store(alpha + cell, before, inside & (backward == 0))
        tl.store(beta + cell, row, inside & (backward == 1))
        cell += direction * width


def forward_backward(blank: Tensor, label: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
    alpha, beta = torch.empty_like(blank), torch.empty_like(blank)
    block = block_size(lattices.targets.shape[1] + 1)
    _forward_backward[len(lattices.starts), 2](
        blank, label, lattices.starts, lattices.frames, lattices.widths, alpha, beta,
        MONOTONIC=lattices.monotonic, BLOCK=block, num_warps=warps(block),
    )  # fmt: skip
    return alpha, beta


@triton.jit(do_not_specialize=["max_frames"])
def _arc_gradients(
    blank: tl.tensor, label: tl.tensor, alpha: tl.tensor, beta: tl.tensor, grad_loss: tl.tensor,
    starts: tl.tensor, frames: tl.tensor, widths: tl.tensor, max_frames: int, negligible: float,
    by_blank: tl.tensor, by_label: tl.tensor, lows: tl.tensor, counts: tl.tensor,
    MONOTONIC: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    frame = tl.program_id(0)
    b, t = frame // max_frames, frame % max_frames
    start, length, width = tl.load(starts + b), tl.load(frames + b), tl.load(widths + b)
    u = tl.arange(0, BLOCK)
    cell, inside, goes_on = start + t * width + u, (u < width) & (t < length), t + 1 < length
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
    stay, gain = _arcs(blank, label, cell, inside, has_label)
    blank_share, label_share = tl.exp(before + stay + after_blank), tl.exp(before + gain + after_label)
    tl.store(by_blank + cell, blank_share * tl.load(grad_loss + b), inside)
    tl.store(by_label + cell, label_share * tl.load(grad_loss + b), inside)
    visited = tl.where(blank_share + label_share < negligible, 0, inside.to(tl.int32)) != 0  # a NaN counts
    low = tl.min(tl.where(visited, u, BLOCK), 0)
    tl.store(lows + frame, low)
    tl.store(counts + frame, tl.maximum(tl.max(tl.where(visited, u + 1, 0), 0) - low, 0))


def arc_gradients(
    blank: Tensor, label: Tensor, alpha: Tensor, beta: Tensor, grad_loss: Tensor, lattices: Lattices
) -> tuple[Tensor, Tensor, Spans]:
    """`grad_loss` times the probability that a path leaves a cell by its blank, and by its label; the cells visited."""
    by_blank, by_label = torch.empty_like(blank), torch.empty_like(blank)
    lows, counts = (torch.empty_like(lattices.everything.counts) for _ in range(2))
    block = block_size(lattices.targets.shape[1] + 1)
    _arc_gradients[counts.numel(),](
        blank, label, alpha, beta, grad_loss, lattices.starts, lattices.frames, lattices.widths, counts.shape[1],
        NEGLIGIBLE, by_blank, by_label, lows, counts, MONOTONIC=lattices.monotonic, BLOCK=block, num_warps=warps(block),
    )  # fmt: skip
    return by_blank, by_label, _spans(lows, counts)
