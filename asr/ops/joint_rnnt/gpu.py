"""Triton kernels. None uses atomics, so results repeat bit for bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import LOG_ZERO, block_size, log_add, warps
from asr.ops.joint_rnnt.lattice import MIX_A, MIX_B, UNIT_STRIDE, Lattice, drop_threshold

CHUNK_ELEMENTS = 2**26  # 128 MiB of bf16 logits
_TILE = 4096
_MIX_A, _MIX_B, _UNIT_STRIDE = tl.constexpr(MIX_A), tl.constexpr(MIX_B), tl.constexpr(UNIT_STRIDE)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.float64:
        raise ValueError("joint_rnnt_loss has no float64 kernel on a GPU: use float32, or the CPU")
    return dtype


def _tile(width: int) -> tuple[int, int]:
    """Rows and columns of a tile over a matrix that is `width` wide."""
    columns = block_size(width, 1024)
    return _TILE // columns, columns


@triton.jit(do_not_specialize=["count", "threshold"])
def _hidden(
    enc: tl.tensor, pred: tl.tensor, enc_row: tl.tensor, pred_row: tl.tensor, key: tl.tensor, out: tl.tensor,
    count: int, width: int, threshold: int, scale: float,
    DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    h = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (cell < count)[:, None] & (h < width)
    left = tl.load(enc + tl.load(enc_row + cell, cell < count, 0)[:, None] * width + h, inside, 0)
    right = tl.load(pred + tl.load(pred_row + cell, cell < count, 0)[:, None] * width + h, inside, 0)
    value = left.to(tl.float32) + right.to(tl.float32)
    value = tl.where(value < 0, 0.0, value)  # in this order a NaN passes through
    if DROPOUT:
        x = tl.load(key + cell, cell < count, 0).to(tl.uint32)[:, None] + h.to(tl.uint32) * _UNIT_STRIDE
        x = (x ^ (x >> 16)) * _MIX_A
        x = (x ^ (x >> 15)) * _MIX_B
        x = x ^ (x >> 15)
        value = tl.where((x >> 8).to(tl.int32) >= threshold, value * scale, 0.0)
    tl.store(out + cell[:, None] * width + h, value, inside)


def hidden(enc: Tensor, pred: Tensor, lattice: Lattice, cells: slice, dropout: float) -> Tensor:
    count, width = cells.stop - cells.start, enc.shape[2]
    out = enc.new_empty(count, width)
    rows, columns = _tile(width)
    _hidden[triton.cdiv(count, rows), triton.cdiv(width, columns)](
        enc, pred, lattice.enc_row[cells], lattice.pred_row[cells], lattice.key[cells], out,
        count, width, drop_threshold(dropout), 1 / (1 - dropout), DROPOUT=dropout > 0, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out


@triton.jit
def _log_sum_exp(row: tl.tensor, live: tl.tensor, classes: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    peak = tl.full((ROWS,), LOG_ZERO, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for first in range(0, classes, COLUMNS):
        v = (first + tl.arange(0, COLUMNS))[None, :]
        x = tl.load(row[:, None] + v, live[:, None] & (v < classes), 0).to(tl.float32)
        x = tl.where(v < classes, x, LOG_ZERO)
        new_peak = tl.maximum(peak, tl.max(x, 1))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak[:, None]), 1)
        peak = new_peak
    return peak + tl.log(total)


@triton.jit(do_not_specialize=["count", "blank"])
def _arc_scores(
    logits: tl.tensor, label: tl.tensor, blank_score: tl.tensor, label_score: tl.tensor,
    count: int, classes: int, blank: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live, row = cell < count, logits + cell * classes
    norm = _log_sum_exp(row, live, classes, ROWS, COLUMNS)
    tl.store(blank_score + cell, tl.load(row + blank, live, 0).to(tl.float32) - norm, live)
    tl.store(label_score + cell, tl.load(row + tl.load(label + cell, live, 0), live, 0).to(tl.float32) - norm, live)


def arc_scores(logits: Tensor, label: Tensor, blank: int, blank_score: Tensor, label_score: Tensor) -> None:
    count, classes = logits.shape
    rows, columns = _tile(classes)
    _arc_scores[triton.cdiv(count, rows),](
        logits, label, blank_score, label_score, count, classes, blank, ROWS=rows, COLUMNS=columns
    )


@triton.jit
def _compose(gain_1: tl.tensor, sum_1: tl.tensor, gain_2: tl.tensor, sum_2: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Chain two maps x -> log_add(x + gain, sum)."""
    return gain_1 + gain_2, log_add(sum_1 + gain_2, sum_2)


@triton.jit
def _forward_backward(
    blank: tl.tensor, label: tl.tensor, starts: tl.tensor, frames: tl.tensor, widths: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program an utterance and direction. A frame's row is one scan and stays in registers."""
    b = tl.program_id(0)
    start, length, width = tl.load(starts + b), tl.load(frames + b).to(tl.int32), tl.load(widths + b)
    u = tl.arange(0, BLOCK)
    inside = u < width
    entry = tl.where(u == 0, 0.0, LOG_ZERO)
    if tl.program_id(1) == 0:
        for t in range(length):
            cell = start + t * width + u
            gain = tl.load(label + cell - 1, inside & (u > 0), 0)
            _, row = tl.associative_scan((gain, entry), 0, _compose)
            tl.store(alpha + cell, row, inside)
            entry = row + tl.load(blank + cell, inside, 0)
    else:
        for t in range(length):
            cell = start + (length - t) * width - 1 - u
            gain = tl.load(label + cell, inside & (u > 0), 0)
            _, entry = tl.associative_scan((gain, entry + tl.load(blank + cell, inside, 0)), 0, _compose)
            tl.store(beta + cell, entry, inside)


@triton.jit
def _monotonic_forward_backward(
    blank: tl.tensor, label: tl.tensor, starts: tl.tensor, frames: tl.tensor, widths: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Every arc leads to the next frame, so a row is the sum of the last one and its shifted copy."""
    b = tl.program_id(0)
    start, length, width = tl.load(starts + b), tl.load(frames + b).to(tl.int32), tl.load(widths + b)
    u = tl.arange(0, BLOCK)
    inside = u < width
    row = tl.where(u == 0, 0.0, LOG_ZERO)
    for t in range(length):
        shifted = tl.where(u > 0, tl.gather(row, tl.maximum(u - 1, 0), 0), LOG_ZERO)
        if tl.program_id(1) == 0:
            cell = start + t * width + u
            tl.store(alpha + cell, row, inside)
            row = log_add(
                row + tl.load(blank + cell, inside, 0), shifted + tl.load(label + cell - 1, inside & (u > 0), 0)
            )
        else:
            cell = start + (length - t) * width - 1 - u
            row = log_add(row + tl.load(blank + cell, inside, 0), shifted + tl.load(label + cell, inside, 0))
            tl.store(beta + cell, row, inside)


def forward_backward(scores: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor]:
    alpha, beta = torch.zeros_like(scores)
    block = block_size(lattice.max_width)
    kernel = _monotonic_forward_backward if lattice.monotonic else _forward_backward
    kernel[len(lattice.starts), 2](
        scores[0], scores[1], lattice.starts, lattice.frames, lattice.widths, alpha, beta,
        BLOCK=block, num_warps=warps(block),
    )  # fmt: skip
    return alpha, beta


@triton.jit(do_not_specialize=["count", "blank"])
def _logit_gradient(
    logits: tl.tensor, label: tl.tensor, by_blank: tl.tensor, by_label: tl.tensor, out: tl.tensor,
    count: int, classes: int, blank: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    cell = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = cell < count
    norm = _log_sum_exp(logits + cell * classes, live, classes, ROWS, COLUMNS)[:, None]
    target = tl.load(label + cell, live, 0)[:, None]
    blank_share, label_share = tl.load(by_blank + cell, live, 0)[:, None], tl.load(by_label + cell, live, 0)[:, None]
    for first in range(0, classes, COLUMNS):
        v = (first + tl.arange(0, COLUMNS))[None, :]
        inside, place = live[:, None] & (v < classes), cell[:, None] * classes + v
        gradient = tl.exp(tl.load(logits + place, inside, 0).to(tl.float32) - norm) * (blank_share + label_share)
        gradient -= tl.where(v == blank, blank_share, 0.0) + tl.where(v == target, label_share, 0.0)
        tl.store(out + place, gradient, inside)


def logit_gradient(logits: Tensor, label: Tensor, blank: int, by_blank: Tensor, by_label: Tensor) -> Tensor:
    count, classes = logits.shape
    rows, columns = _tile(classes)
    out = torch.empty_like(logits)
    _logit_gradient[triton.cdiv(count, rows),](
        logits, label, by_blank, by_label, out, count, classes, blank, ROWS=rows, COLUMNS=columns
    )
    return out


@triton.jit(do_not_specialize=["first", "stop", "rows_each"])
def _scatter(
    d_hidden: tl.tensor, hidden: tl.tensor, starts: tl.tensor, frames: tl.tensor, widths: tl.tensor, out: tl.tensor,
    first: int, stop: int, rows_each: int, width: int, scale: float,
    OVER_TIME: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Add to one row of `out` the cells of [first, stop) that were computed from it."""
    row = tl.program_id(0).to(tl.int64)
    b, position = row // rows_each, row % rows_each
    start, length, columns = tl.load(starts + b), tl.load(frames + b), tl.load(widths + b)
    if OVER_TIME:
        origin, stride, terms, exists = start + position, columns, length, position < columns
    else:
        origin, stride, terms, exists = start + position * columns, columns * 0 + 1, columns, position < length
    low = ((tl.maximum(first - origin, 0) + stride - 1) // stride).to(tl.int32)
    high = tl.minimum((tl.maximum(stop - origin, 0) + stride - 1) // stride, terms).to(tl.int32)
    if exists & (low < high):
        h = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for term in range(low, high, ROWS):
            k = (term + tl.arange(0, ROWS))[:, None]
            place, inside = (origin + k * stride - first) * width + h[None, :], (k < high) & (h[None, :] < width)
            active = tl.load(hidden + place, inside, 0).to(tl.float32) > 0
            total += tl.where(active, tl.load(d_hidden + place, inside, 0).to(tl.float32), 0.0)
        target = out + row * width + h
        updated = tl.load(target, h < width, 0) + scale * tl.sum(total, 0)
        tl.debug_barrier()  # several warps may hold copies of one sum: all read before any writes
        tl.store(target, updated, h < width)


def scatter(
    d_hidden: Tensor, hidden: Tensor, lattice: Lattice, cells: slice, scale: float, d_enc: Tensor, d_pred: Tensor
) -> None:
    width = hidden.shape[1]
    columns = block_size(width, 512)
    for out, over_time in (d_enc, False), (d_pred, True):
        _scatter[out.shape[0] * out.shape[1], triton.cdiv(width, columns)](
            d_hidden, hidden, lattice.starts, lattice.frames, lattice.widths, out,
            cells.start, cells.stop, out.shape[1], width, scale, OVER_TIME=over_time, ROWS=8, COLUMNS=columns,
        )  # fmt: skip
