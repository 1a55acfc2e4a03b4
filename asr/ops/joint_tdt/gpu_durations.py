"""Triton kernels for the durations' rows of the joint's output layer, which come after those of the tokens."""

import triton
import triton.language as tl
from torch import Tensor

from asr.ops.joint_rnnt import gpu_hidden
from asr.ops.joint_rnnt.gpu_hidden import Chunk
from asr.ops.joint_rnnt.gpu_products import LOG2_E, in_blocks, launch_options, tile_of_logits
from asr.ops.joint_rnnt.gpu_tiles import Tile

_COLUMNS = 16  # tl.dot takes no fewer


@triton.jit(do_not_specialize=["bias", "listed", "first", "durations"])
def _duration_logits(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, cells: tl.tensor, listed: tl.tensor, out: tl.tensor,
    first: int, units: int, durations: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0) * ROWS
    left = tl.program_id(1) * COLUMNS
    if top < tl.load(listed) - first:
        logits = tile_of_logits(hidden, weight, bias, top, left, units, durations, ROWS, COLUMNS, DEPTH, PRECISION)
        cell = tl.load(cells + top + tl.arange(0, ROWS))[:, None]
        column = left + tl.arange(0, COLUMNS)[None, :]
        tl.store(out + cell * durations + column, logits / LOG2_E, (cell >= 0) & (column < durations))


def store_logits(tile: Tile, weight: Tensor, bias: Tensor, out: Tensor, chunk: Chunk) -> None:
    """Store the durations' logits for the chunk's cells in `out` (cells, D), given the durations' rows of the layer."""
    durations, units = weight.shape
    tile = tile._replace(columns=_COLUMNS, warps=4)
    _duration_logits[len(chunk.hidden) // tile.rows, triton.cdiv(durations, tile.columns)](
        in_blocks(chunk.hidden, tile.rows, tile.depth), in_blocks(weight, tile.columns, tile.depth), bias,
        chunk.cells, chunk.listed, out, chunk.first, units, durations, **launch_options(tile, weight),
    )  # fmt: skip


@triton.jit(do_not_specialize=["listed", "first", "tokens", "durations"])
def _duration_gradient(
    by_cell: tl.tensor, cells: tl.tensor, listed: tl.tensor, d_logits: tl.tensor,
    first: int, tokens: int, durations: int, stride: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0).to(tl.int64) * ROWS
    if top < tl.load(listed) - first:
        row = top + tl.arange(0, ROWS)[:, None]
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        cell = tl.load(cells + row)
        gradient = tl.load(by_cell + cell * durations + column, (cell >= 0) & (column < durations), 0)
        tl.store(d_logits + row * stride + tokens + column, gradient, tokens + column < stride)


def store_gradient(by_cell: Tensor, tokens: int, chunk: Chunk, d_logits: Tensor) -> None:
    """Fill the columns of `d_logits` after the tokens with the chunk's rows of `by_cell` (cells, D), and then zeros."""
    capacity, stride = d_logits.shape
    rows = gpu_hidden.ROW_MULTIPLE
    _duration_gradient[capacity // rows, triton.cdiv(stride - tokens, _COLUMNS)](
        by_cell, chunk.cells, chunk.listed, d_logits, chunk.first, tokens, by_cell.shape[1], stride,
        ROWS=rows, COLUMNS=_COLUMNS,
    )  # fmt: skip
