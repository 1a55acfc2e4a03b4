"""Triton kernels that sum over the paths of TDT lattices, whose cells lie as those of the RNN-T's do.

A program works on a tile with a row for each column of the lattice, and a column for each duration.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import LOG_ZERO, block_size, warps
from asr.ops.joint_rnnt import gpu_lattice
from asr.ops.joint_rnnt.gpu_lattice import Lattices, Spans, store_span


class Arcs(NamedTuple):
    """The log-probabilities that the arcs are made of."""

    blank: Tensor  # (cells)
    label: Tensor  # (cells)
    duration: Tensor  # (cells, D)
    steps: Tensor  # (D) the frames of each duration


def _tile(arcs: Arcs, lattices: Lattices) -> dict[str, Any]:
    block = block_size(lattices.targets.shape[1] + 1)
    choices = triton.next_power_of_2(len(arcs.steps))
    return dict(BLOCK=block, CHOICES=choices, num_warps=warps(block * choices))


@triton.jit
def _log_sum(by_blank: tl.tensor, by_label: tl.tensor) -> tl.tensor:
    """Sum each row of two tiles of log-probabilities together."""
    peak = tl.maximum(tl.max(tl.maximum(by_blank, by_label), 1), LOG_ZERO)[:, None]
    return peak + tl.log(tl.sum(tl.exp(by_blank - peak) + tl.exp(by_label - peak), 1))[:, None]


@triton.jit
def _arriving(
    token: tl.tensor, duration: tl.tensor, alpha: tl.tensor, source: tl.tensor, exists: tl.tensor,
    choice: tl.tensor, durations: int, sigma: float,
) -> tl.tensor:  # fmt: skip
    """Return the log-sum of the paths that arrive by the arc from the cell `source`, for each arc that `exists`."""
    arc = tl.load(token + source, exists, 0) + tl.load(duration + source * durations + choice, exists, 0) - sigma
    return tl.load(alpha + source, exists, LOG_ZERO) + arc


@triton.jit
def _leaving(
    blank: tl.tensor, label: tl.tensor, duration: tl.tensor, beta: tl.tensor, cell: tl.tensor, inside: tl.tensor,
    frames_left: tl.tensor, labels_left: tl.tensor, width: tl.tensor, step: tl.tensor, choice: tl.tensor,
    durations: int, sigma: float,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the log-sums of the paths that leave a cell by a blank, and by a label, of each duration."""
    real = inside & (choice < durations)
    timing = tl.load(duration + cell * durations + choice, real, 0) - sigma
    lands_inside = real & (step < frames_left)
    after_blank = tl.load(beta + cell + step * width, lands_inside & (step > 0), LOG_ZERO)
    after_blank = tl.where(real & (step == frames_left) & (labels_left == 0), 0.0, after_blank)
    after_label = tl.load(beta + cell + step * width + 1, lands_inside & (labels_left > 0), LOG_ZERO)
    by_blank = tl.load(blank + cell, inside, 0) + timing + after_blank
    by_label = tl.load(label + cell, inside, 0) + timing + after_label
    return by_blank, by_label


@triton.jit(do_not_specialize=["durations"])
def _sum_tdt_paths(
    blank: tl.tensor, label: tl.tensor, duration: tl.tensor, steps: tl.tensor,
    starts: tl.tensor, frames: tl.tensor, widths: tl.tensor, validity: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, losses: tl.tensor, durations: int, sigma: float,
    BLOCK: tl.constexpr, CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one utterance in one direction, a diagonal at a time.

    An arc can span many diagonals, so the earlier sums are read back from memory.
    """
    b = tl.program_id(0)
    start = tl.load(starts + b)
    length = tl.load(frames + b)
    width = tl.load(widths + b)
    diagonals = (length + width - 1).to(tl.int32)
    u = tl.arange(0, BLOCK)[:, None]
    choice = tl.arange(0, CHOICES)[None, :]
    step = tl.load(steps + choice, choice < durations, 0)
    if tl.program_id(1) == 0:
        for diagonal in range(diagonals):
            t = diagonal - u
            cell = start + t * width + u
            inside = (u < width) & (t >= 0) & (t < length)
            exists = inside & (choice < durations) & (step <= t)
            source = cell - step * width
            by_blank = _arriving(blank, duration, alpha, source, exists & (step > 0), choice, durations, sigma)
            by_label = _arriving(label, duration, alpha, source - 1, exists & (u > 0), choice, durations, sigma)
            tl.store(alpha + cell, tl.where(diagonal == 0, 0.0, _log_sum(by_blank, by_label)), inside)
            tl.debug_barrier()  # other threads read these sums in the next turn
    else:
        for done in range(diagonals):
            t = diagonals - 1 - done - u
            cell = start + t * width + u
            inside = (u < width) & (t >= 0) & (t < length)
            by_blank, by_label = _leaving(
                blank, label, duration, beta, cell, inside, length - t, width - 1 - u, width, step, choice,
                durations, sigma,
            )  # fmt: skip
            tl.store(beta + cell, _log_sum(by_blank, by_label), inside)
            tl.debug_barrier()
        total = tl.load(beta + start)
        tl.store(losses + b, tl.where(total < LOG_ZERO / 2, float("inf"), -total) * tl.load(validity + b))


def forward_backward(arcs: Arcs, sigma: float, lattices: Lattices) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's alpha and beta, and each utterance's loss."""
    alpha = torch.empty_like(arcs.blank)
    beta = torch.empty_like(arcs.blank)
    losses = torch.empty_like(lattices.validity)
    _sum_tdt_paths[len(losses), 2](
        *arcs, lattices.starts, lattices.frames, lattices.widths, lattices.validity, alpha, beta, losses,
        len(arcs.steps), sigma, **_tile(arcs, lattices),
    )  # fmt: skip
    return alpha, beta, losses


@triton.jit(do_not_specialize=["grad_loss", "max_frames", "durations"])
def _tdt_arc_gradients(
    blank: tl.tensor, label: tl.tensor, duration: tl.tensor, steps: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, grad_loss: tl.tensor,
    starts: tl.tensor, frames: tl.tensor, widths: tl.tensor, validity: tl.tensor,
    by_blank: tl.tensor, by_label: tl.tensor, d_durations: tl.tensor, lows: tl.tensor, counts: tl.tensor,
    max_frames: int, durations: int, sigma: float, negligible: float, BLOCK: tl.constexpr, CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one frame of one utterance."""
    frame = tl.program_id(0)
    b = frame // max_frames
    t = frame % max_frames
    start = tl.load(starts + b)
    length = tl.load(frames + b)
    width = tl.load(widths + b)
    total = tl.load(beta + start)
    u = tl.arange(0, BLOCK)[:, None]
    choice = tl.arange(0, CHOICES)[None, :]
    step = tl.load(steps + choice, choice < durations, 0)
    cell = start + t * width + u
    has_path = tl.where(total < LOG_ZERO / 2, 0, 1) != 0  # a NaN counts as a path
    inside = (u < width) & (t < length) & has_path
    after_blank, after_label = _leaving(
        blank, label, duration, beta, cell, inside, length - t, width - 1 - u, width, step, choice, durations, sigma
    )
    before = tl.load(alpha + cell, inside, LOG_ZERO) - total
    blank_flows = tl.exp(before + after_blank)
    label_flows = tl.exp(before + after_label)
    blank_posterior = tl.sum(blank_flows, 1)[:, None]
    label_posterior = tl.sum(label_flows, 1)[:, None]
    visits = blank_posterior + label_posterior
    factor = tl.load(grad_loss + b) * tl.load(validity + b)
    tl.store(by_blank + cell, blank_posterior * factor, inside)
    tl.store(by_label + cell, label_posterior * factor, inside)
    place = cell * durations + choice
    real = inside & (choice < durations)
    expected = tl.exp(tl.load(duration + place, real, LOG_ZERO)) * visits
    tl.store(d_durations + place, (expected - blank_flows - label_flows) * factor, real)
    store_span(lows + frame, counts + frame, u, visits, inside, negligible, BLOCK)


def arc_gradients(
    arcs: Arcs, sigma: float, alpha: Tensor, beta: Tensor, grad_loss: Tensor, lattices: Lattices
) -> tuple[Tensor, Tensor, Tensor, Spans]:
    """Return what the RNN-T's `arc_gradients` does, with the gradient of the durations' logits in the third place."""
    by_blank, by_label, d_durations = (torch.empty_like(x) for x in (arcs.blank, arcs.label, arcs.duration))
    lows, counts = (torch.empty_like(lattices.everything.counts) for _ in range(2))
    _tdt_arc_gradients[counts.numel(),](
        *arcs, alpha, beta, grad_loss, lattices.starts, lattices.frames, lattices.widths, lattices.validity,
        by_blank, by_label, d_durations, lows, counts, counts.shape[1], len(arcs.steps), sigma, gpu_lattice.NEGLIGIBLE,
        **_tile(arcs, lattices),
    )  # fmt: skip
    return by_blank, by_label, d_durations, Spans.of(lows, counts)
