"""Triton kernels that compute the joint's hidden layer for a chunk of cells, and pass its gradient to the inputs."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import block_size
from asr.ops.joint_rnnt.dropout import MIX_A, MIX_B, UNIT_STRIDE, drop_threshold
from asr.ops.joint_rnnt.gpu_lattice import Lattices, Spans

ROW_MULTIPLE = 128  # a multiple of every product's tile along the cells
_MIX_A = tl.constexpr(MIX_A)
_MIX_B = tl.constexpr(MIX_B)
_UNIT_STRIDE = tl.constexpr(UNIT_STRIDE)


class Chunk(NamedTuple):
    """Holds a row for each cell of `spans` from `first` on, and then rows of zeros up to a multiple of ROW_MULTIPLE."""

    spans: Spans
    listed: Tensor  # how many cells `spans` holds
    first: int
    hidden: Tensor
    cells: Tensor  # each row's index in the lattices; -1 in a row of zeros
    labels: Tensor  # the label that leaves the cell; 0 where none does


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_A
    x = (x ^ (x >> 15)) * _MIX_B
    return x ^ (x >> 15)


@triton.jit(do_not_specialize=["targets", "seed", "first", "capacity", "max_frames", "max_labels", "threshold"])
def _hidden(
    enc: tl.tensor, pred: tl.tensor, targets: tl.tensor, starts: tl.tensor, widths: tl.tensor, seed: tl.tensor,
    lows: tl.tensor, counts: tl.tensor, ends: tl.tensor, hidden: tl.tensor, cells: tl.tensor, labels: tl.tensor,
    first: int, capacity: int, max_frames: int, max_labels: int, units: int, stride: int, threshold: int, scale: float,
    ROW_MULTIPLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one frame's cells and one strip of units."""
    frame = tl.program_id(0).to(tl.int64)
    end = tl.load(ends + frame) - first
    begin = end - tl.load(counts + frame)
    stop = end
    if frame == tl.num_programs(0) - 1:
        stop = tl.cdiv(tl.maximum(end, 0), ROW_MULTIPLE) * ROW_MULTIPLE
    stop = tl.minimum(stop, capacity)
    if tl.maximum(begin, 0) < stop:
        b = frame // max_frames
        t = frame % max_frames
        low = tl.load(lows + frame)
        width = tl.load(widths + b)
        first_cell = tl.load(starts + b) + t * width
        h = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        left = tl.load(enc + frame * units + h, h < units, 0).to(tl.float32)
        if seed is not None:
            key = _mix(_mix(tl.load(seed).to(tl.uint32)) + (tl.load(seed) >> 32).to(tl.uint32))
            key = _mix(_mix(key + b.to(tl.uint32)) + t.to(tl.uint32))
        for top in range(tl.maximum(begin, 0).to(tl.int32), stop.to(tl.int32), ROWS):
            row = (top + tl.arange(0, ROWS))[:, None].to(tl.int64)
            u = low + row - begin
            live = row < end
            value = left + tl.load(pred + (b * (max_labels + 1) + u) * units + h, live & (h < units), 0).to(tl.float32)
            value = tl.where(value < 0, 0.0, value)  # in this order a NaN passes through
            if seed is not None:
                draw = _mix(_mix(key + u.to(tl.uint32)) + h.to(tl.uint32) * _UNIT_STRIDE) >> 8
                value = tl.where(draw.to(tl.int32) >= threshold, value * scale, 0.0)
            tl.store(hidden + row * stride + h, tl.where(live, value, 0.0), (row < stop) & (h < stride))
            writes = (row < stop) & (tl.program_id(1) == 0)
            tl.store(cells + row, tl.where(live, first_cell + u, -1), writes)
            tl.store(labels + row, tl.load(targets + b * max_labels + u, writes & live & (u < width - 1), 0), writes)


def fill(chunk: Chunk, enc: Tensor, pred: Tensor, lattices: Lattices, dropout: float, seed: Tensor | None) -> None:
    """Store dropout(relu(enc + pred)) for the chunk's cells in `chunk.hidden`, and their indices and labels."""
    batch, max_frames, units = enc.shape
    hidden = chunk.hidden
    columns = block_size(units, 512)
    _hidden[batch * max_frames, triton.cdiv(units, columns)](
        enc, pred, lattices.targets, lattices.starts, lattices.widths, seed, *chunk.spans,
        hidden, chunk.cells, chunk.labels, chunk.first, len(hidden), max_frames, pred.shape[1] - 1,
        units, hidden.stride(0), drop_threshold(dropout), 1 / (1 - dropout),
        ROW_MULTIPLE=ROW_MULTIPLE, ROWS=4096 // columns, COLUMNS=columns,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first", "capacity", "batch", "max_frames", "max_width"])
def _scatter(
    d_hidden: tl.tensor, lows: tl.tensor, counts: tl.tensor, ends: tl.tensor, d_enc: tl.tensor, d_pred: tl.tensor,
    first: int, capacity: int, batch: int, max_frames: int, max_width: int, units: int, stride: int, scale: float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes a row of `d_pred` or `d_enc`, and adds to it the chunk's rows that were computed from it."""
    place = tl.program_id(0).to(tl.int64)
    h = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if place < batch * max_width:  # these take longest, so they start first
        frame = place // max_width * max_frames
        u = place % max_width
        out = d_pred + place * units + h
        begin = tl.load(ends + frame) - tl.load(counts + frame) - first
        touched = (begin < capacity) & (tl.load(ends + frame + max_frames - 1) > first)
        for top in range(0, tl.where(touched, max_frames, 0), ROWS):
            t = (top + tl.arange(0, ROWS))[:, None]
            count = tl.load(counts + frame + t, t < max_frames, 0)
            rank = u - tl.load(lows + frame + t, t < max_frames, 0)
            row = tl.load(ends + frame + t, t < max_frames, 0) - count + rank - first
            inside = (rank >= 0) & (rank < count) & (row >= 0) & (row < capacity) & (h[None, :] < units)
            total += tl.load(d_hidden + row * stride + h[None, :], inside, 0).to(tl.float32)
    else:
        frame = place - batch * max_width
        out = d_enc + frame * units + h
        end = tl.load(ends + frame) - first
        begin = tl.minimum(tl.maximum(end - tl.load(counts + frame), 0), capacity)
        stop = tl.minimum(tl.maximum(end, 0), capacity)
        touched = begin < stop
        for top in range(begin.to(tl.int32), stop.to(tl.int32), ROWS):
            rows = (top + tl.arange(0, ROWS))[:, None].to(tl.int64)
            wanted = (rows < stop) & (h[None, :] < units)
            total += tl.load(d_hidden + rows * stride + h[None, :], wanted, 0).to(tl.float32)
    if touched:
        updated = tl.load(out, h < units, 0) + scale * tl.sum(total, 0)
        tl.debug_barrier()  # several warps may hold copies of one sum: all read before any writes
        tl.store(out, updated, h < units)


def scatter(chunk: Chunk, dropout: float, d_enc: Tensor, d_pred: Tensor) -> None:
    """Add the hidden layer's gradient, which `chunk.hidden` must hold by now, to `d_enc` and `d_pred`."""
    batch, max_frames, units = d_enc.shape
    max_width = d_pred.shape[1]
    d_hidden = chunk.hidden
    columns = block_size(units, 512)
    _scatter[batch * (max_width + max_frames), triton.cdiv(units, columns)](
        d_hidden, *chunk.spans, d_enc, d_pred, chunk.first, len(d_hidden), batch, max_frames, max_width,
        units, d_hidden.stride(0), 1 / (1 - dropout), ROWS=4, COLUMNS=columns, num_warps=2,
    )  # fmt: skip
