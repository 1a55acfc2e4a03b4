"""The joint's matrix products in Triton, each with the work that follows it fused in.

Unlike a BLAS call, they read the number of rows on the device, so the host need not know it. Every matrix is contiguous
and has a `padded_width`, with zeros in the extra columns.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from asr.ops._triton import LOG_ZERO, describe_card
from asr.ops.joint_rnnt.gpu_hidden import Chunk
from asr.ops.joint_rnnt.gpu_tiles import Tile

LOG2_E = tl.constexpr(1.4426950408889634)
_WARPS_PER_MULTIPROCESSOR = 8  # this many fit when each thread takes the most registers


def padded_width(columns: int) -> int:
    """Round up to a multiple of 16, since only then does Triton know that it can load 16 bytes of a row at once."""
    return triton.cdiv(columns, 16) * 16


def launch_options(tile: Tile, operand: Tensor) -> dict[str, Any]:
    """Return the keywords with which to launch a product of this operand."""
    # Three TF32 products come close to float32; one is enough where torch's own products may use it.
    exact = operand.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    shape = dict(ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth)
    return dict(shape, PRECISION="tf32x3" if exact else "tf32", num_warps=tile.warps, num_stages=tile.stages)


def in_blocks(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor | tuple[Tensor, int, int]:
    """Make the argument through which a kernel reads and writes blocks of this size. See `_descriptor`.

    Without TMA, Triton turns a descriptor from the host into pointers of unknown alignment, and loads one element at a
    time. So there the kernel gets the pointer and the sizes, whose alignment Triton sees.
    """
    if describe_card(matrix.device).has_tma:
        return TensorDescriptor.from_tensor(matrix, [rows, columns])
    return matrix, matrix.shape[0], matrix.shape[1]


@triton.jit
def _descriptor(matrix: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Turn either result of `in_blocks` into a descriptor."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix
    else:
        pointer, rows, columns = matrix
        return tl.make_tensor_descriptor(pointer, [rows, columns], [columns, 1], [ROWS, COLUMNS])


@triton.jit
def tile_of_logits(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, top: tl.tensor, left: tl.tensor, units: int, classes: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute a tile of the logits, in bits, which saves a multiplication before each exponential."""
    hidden_blocks = _descriptor(hidden, ROWS, DEPTH)
    weight_blocks = _descriptor(weight, COLUMNS, DEPTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for unit in range(0, units, DEPTH):
        weights = weight_blocks.load([left, unit])
        total = tl.dot(hidden_blocks.load([top, unit]), weights.T, total, input_precision=PRECISION)
    column = left + tl.arange(0, COLUMNS)
    return total * LOG2_E + (tl.load(bias + column, column < classes, LOG_ZERO) * LOG2_E)[None, :]


@triton.jit(do_not_specialize=["listed", "first", "blank"])
def _arc_scores(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, cells: tl.tensor, labels: tl.tensor, listed: tl.tensor,
    norms: tl.tensor, blank_scores: tl.tensor, label_scores: tl.tensor,
    first: int, units: int, classes: int, blank: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0) * ROWS
    if top < tl.load(listed) - first:
        row = top + tl.arange(0, ROWS)
        column = tl.arange(0, COLUMNS)[None, :]
        label = tl.load(labels + row)
        peak = tl.full((ROWS,), LOG_ZERO, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        blank_logit = tl.zeros((ROWS,), tl.float32)
        label_logit = tl.zeros((ROWS,), tl.float32)
        for left in range(0, classes, COLUMNS):
            logits = tile_of_logits(hidden, weight, bias, top, left, units, classes, ROWS, COLUMNS, DEPTH, PRECISION)
            blank_logit += tl.sum(tl.where(column == blank - left, logits, 0.0), 1)
            label_logit += tl.sum(tl.where(column == (label - left)[:, None], logits, 0.0), 1)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[:, None]), 1)
            peak = new_peak
        cell = tl.load(cells + row)
        norm = peak + tl.log2(total)
        tl.store(norms + cell, norm, cell >= 0)
        tl.store(blank_scores + cell, (blank_logit - norm) / LOG2_E, cell >= 0)
        tl.store(label_scores + cell, (label_logit - norm) / LOG2_E, cell >= 0)


def arc_scores(
    tile: Tile, chunk: Chunk, weight: Tensor, bias: Tensor, blank: int,
    norms: Tensor, blank_scores: Tensor, label_scores: Tensor,
) -> None:  # fmt: skip
    """Store each cell's log-sum-exp, in bits, and its arcs' log-probabilities. The logits never leave the chip."""
    classes, units = weight.shape
    _arc_scores[len(chunk.hidden) // tile.rows,](
        in_blocks(chunk.hidden, tile.rows, tile.depth), in_blocks(weight, tile.columns, tile.depth), bias,
        chunk.cells, chunk.labels, chunk.listed, norms, blank_scores, label_scores, chunk.first, units, classes, blank,
        **launch_options(tile, weight),
    )  # fmt: skip


@triton.jit(do_not_specialize=["listed", "first", "blank"])
def _logit_gradient(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, cells: tl.tensor, labels: tl.tensor, listed: tl.tensor,
    norms: tl.tensor, by_blank: tl.tensor, by_label: tl.tensor, d_logits: tl.tensor,
    first: int, units: int, classes: int, blank: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0) * ROWS
    if top < tl.load(listed) - first:
        gradient_blocks = _descriptor(d_logits, ROWS, COLUMNS)
        row = top + tl.arange(0, ROWS)
        column = tl.arange(0, COLUMNS)[None, :]
        cell = tl.load(cells + row)
        label = tl.load(labels + row)[:, None]
        norm = tl.load(norms + cell, cell >= 0, -LOG_ZERO)[:, None]
        blank_taken = tl.load(by_blank + cell, cell >= 0, 0)[:, None]
        label_taken = tl.load(by_label + cell, cell >= 0, 0)[:, None]
        for left in range(0, classes, COLUMNS):
            logits = tile_of_logits(hidden, weight, bias, top, left, units, classes, ROWS, COLUMNS, DEPTH, PRECISION)
            taken = tl.where(column == blank - left, blank_taken, tl.where(column == label - left, label_taken, 0.0))
            gradient = tl.exp2(logits - norm) * (blank_taken + label_taken) - taken
            gradient_blocks.store([top, left], gradient.to(gradient_blocks.dtype))


def logit_gradient(
    tile: Tile, chunk: Chunk, weight: Tensor, bias: Tensor, blank: int,
    norms: Tensor, by_blank: Tensor, by_label: Tensor, d_logits: Tensor,
) -> None:  # fmt: skip
    """Compute the chunk's logits again, and store their gradient in `d_logits`."""
    classes, units = weight.shape
    _logit_gradient[len(d_logits) // tile.rows,](
        in_blocks(chunk.hidden, tile.rows, tile.depth), in_blocks(weight, tile.columns, tile.depth), bias,
        chunk.cells, chunk.labels, chunk.listed, norms, by_blank, by_label,
        in_blocks(d_logits, tile.rows, tile.columns), chunk.first, units, classes, blank,
        **launch_options(tile, weight),
    )  # fmt: skip


@triton.jit(do_not_specialize=["listed", "first", "capacity"])
def _weight_gradient(
    d_logits: tl.tensor, hidden: tl.tensor, listed: tl.tensor, d_weight: tl.tensor, d_bias: tl.tensor,
    first: int, capacity: int, units: int, classes: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one tile of the weight and one part of the cells.

    The bias is treated as the weight of a unit that is always 1.
    """
    left = tl.program_id(0) * COLUMNS
    top = tl.program_id(1) * ROWS
    part = tl.program_id(2)
    cells = tl.minimum(tl.maximum(tl.load(listed) - first, 0), capacity).to(tl.int32)
    if part * DEPTH < cells:
        gradient_blocks = _descriptor(d_logits, DEPTH, ROWS)
        hidden_blocks = _descriptor(hidden, DEPTH, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        bias_total = tl.zeros((ROWS, 16), tl.float32)  # 16 equal columns, since tl.dot takes no fewer
        ones = tl.full((DEPTH, 16), 1, tl.float32).to(hidden_blocks.dtype)
        for cell in range(part * DEPTH, cells, tl.num_programs(2) * DEPTH):
            gradient = gradient_blocks.load([cell, top]).T
            total = tl.dot(gradient, hidden_blocks.load([cell, left]), total, input_precision=PRECISION)
            bias_total = tl.dot(gradient, ones, bias_total, input_precision=PRECISION)
        row = (top + tl.arange(0, ROWS))[:, None]
        unit = (left + tl.arange(0, COLUMNS))[None, :]
        place = part.to(tl.int64) * classes + row
        # Each address has one writer, so these additions happen in a fixed order.
        tl.atomic_add(d_weight + place * units + unit, total, (row < classes) & (unit < units), sem="relaxed")
        tl.atomic_add(d_bias + place, tl.sum(bias_total, 1)[:, None] / 16, (row < classes) & (left == 0), sem="relaxed")


def zero_parts(tile: Tile, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Allocate the weight's and the bias's gradients, in as many parts as keep every multiprocessor busy."""
    classes, units = weight.shape
    programs = describe_card(weight.device).multiprocessors * _WARPS_PER_MULTIPROCESSOR // tile.warps
    parts = max(1, programs // (triton.cdiv(classes, tile.rows) * triton.cdiv(units, tile.columns)))
    d_weight = weight.new_zeros(parts, classes, units, dtype=torch.float32)
    d_bias = weight.new_zeros(parts, classes, dtype=torch.float32)
    return d_weight, d_bias


def add_weight_gradient(tile: Tile, chunk: Chunk, d_logits: Tensor, d_weight: Tensor, d_bias: Tensor) -> None:
    """Add this chunk's part to the gradients that `zero_parts` has allocated."""
    parts, classes, units = d_weight.shape
    _weight_gradient[triton.cdiv(units, tile.columns), triton.cdiv(classes, tile.rows), parts](
        in_blocks(d_logits, tile.depth, tile.rows), in_blocks(chunk.hidden, tile.depth, tile.columns), chunk.listed,
        d_weight, d_bias, chunk.first, len(d_logits), units, classes, **launch_options(tile, d_logits),
    )  # fmt: skip


@triton.jit(do_not_specialize=["listed", "first"])
def _hidden_gradient(
    d_logits: tl.tensor, weight: tl.tensor, hidden: tl.tensor, listed: tl.tensor, first: int, units: int, classes: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    strips = tl.cdiv(units, COLUMNS)
    top = tl.program_id(0) // strips * ROWS
    left = tl.program_id(0) % strips * COLUMNS
    if top < tl.load(listed) - first:
        gradient_blocks = _descriptor(d_logits, ROWS, DEPTH)
        weight_blocks = _descriptor(weight, DEPTH, COLUMNS)
        hidden_blocks = _descriptor(hidden, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for label in range(0, classes, DEPTH):
            gradient = gradient_blocks.load([top, label])
            total = tl.dot(gradient, weight_blocks.load([label, left]), total, input_precision=PRECISION)
        active = hidden_blocks.load([top, left]).to(tl.float32) > 0
        hidden_blocks.store([top, left], tl.where(active, total, 0.0).to(hidden_blocks.dtype))


def hidden_gradient(tile: Tile, chunk: Chunk, d_logits: Tensor, weight: Tensor) -> None:
    """Overwrite `chunk.hidden` with its gradient, which is 0 where the ReLU or dropout gave 0."""
    classes, units = weight.shape
    _hidden_gradient[len(d_logits) // tile.rows * triton.cdiv(units, tile.columns),](
        in_blocks(d_logits, tile.rows, tile.depth), in_blocks(weight, tile.depth, tile.columns),
        in_blocks(chunk.hidden, tile.rows, tile.columns), chunk.listed, chunk.first, units, classes,
        **launch_options(tile, weight),
    )  # fmt: skip
