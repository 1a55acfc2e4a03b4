"""The joint's matrix products in Triton, each with the work that follows it fused in.

Unlike a BLAS call, they read the number of rows on the device, so the host need not know it.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from asr.ops._triton import LOG_ZERO
from asr.ops.joint_rnnt.gpu_hidden import Chunk

_LOG2_E = tl.constexpr(1.4426950408889634)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# For 16-bit inputs on a GPU with Hopper's shared memory; SMALL_TILE serves all else.
LARGE_TILES = {
    "scores": Tile(128, 128, 64, 4, 3),
    "logits": Tile(128, 128, 32, 4, 4),
    "weight": Tile(128, 256, 64, 8, 4),
    "hidden": Tile(128, 128, 64, 4, 3),
}
SMALL_TILE = Tile(64, 64, 32, 4, 3)


@functools.cache
def _hardware(device: torch.device) -> tuple[int, int]:
    """Multiprocessors, and the bytes of shared memory that a program may take."""
    if device.type != "cuda":  # Triton's interpreter
        return 2, 2**18
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin  # type: ignore[attr-defined]


def _tile(product: str, like: Tensor) -> Tile:
    return LARGE_TILES[product] if like.itemsize == 2 and _hardware(like.device)[1] >= 227 * 1024 else SMALL_TILE


def _options(tile: Tile, like: Tensor) -> dict[str, Any]:
    # Three TF32 products come close to float32; one is enough where torch's own products may use it.
    exact = like.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    shape = dict(ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth)
    return dict(shape, PRECISION="tf32x3" if exact else "tf32", num_warps=tile.warps, num_stages=tile.stages)


def _blocks(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, columns])


def empty_matrix(like: Tensor, rows: int, columns: int) -> Tensor:
    """Its rows start at multiples of 16 bytes, as a descriptor needs."""
    return like.new_empty(rows, triton.cdiv(columns, 16) * 16)[:, :columns]


@triton.jit
def _logits(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, top: tl.tensor, left: tl.tensor, units: int, classes: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of the logits, in bits, which saves a multiplication before each exponential."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for h in range(0, units, DEPTH):
        total = tl.dot(hidden.load([top, h]), weight.load([left, h]).T, total, input_precision=PRECISION)
    v = left + tl.arange(0, COLUMNS)
    return total * _LOG2_E + (tl.load(bias + v, v < classes, LOG_ZERO) * _LOG2_E)[None, :]


@triton.jit(do_not_specialize=["listed", "first", "blank"])
def _arc_scores(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, cells: tl.tensor, labels: tl.tensor, listed: tl.tensor,
    norms: tl.tensor, blank_scores: tl.tensor, label_scores: tl.tensor,
    first: int, units: int, classes: int, blank: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0) * ROWS
    if top < tl.load(listed) - first:
        row, v = top + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        label = tl.load(labels + row)
        peak, total = tl.full((ROWS,), LOG_ZERO, tl.float32), tl.zeros((ROWS,), tl.float32)
        of_blank, of_label = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for left in range(0, classes, COLUMNS):
            x = _logits(hidden, weight, bias, top, left, units, classes, ROWS, COLUMNS, DEPTH, PRECISION)
            of_blank += tl.sum(tl.where(v == blank - left, x, 0.0), 1)
            of_label += tl.sum(tl.where(v == (label - left)[:, None], x, 0.0), 1)
            new_peak = tl.maximum(peak, tl.max(x, 1))
            total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(x - new_peak[:, None]), 1)
            peak = new_peak
        cell, norm = tl.load(cells + row), peak + tl.log2(total)
        tl.store(norms + cell, norm, cell >= 0)
        tl.store(blank_scores + cell, (of_blank - norm) / _LOG2_E, cell >= 0)
        tl.store(label_scores + cell, (of_label - norm) / _LOG2_E, cell >= 0)


def arc_scores(
    chunk: Chunk, weight: Tensor, bias: Tensor, blank: int, norms: Tensor, blank_scores: Tensor, label_scores: Tensor
) -> None:
    """Store each cell's log-sum-exp, in bits, and its arcs' log-probabilities. The logits never leave the chip."""
    tile, (classes, units) = _tile("scores", weight), weight.shape
    _arc_scores[len(chunk.hidden) // tile.rows,](
        _blocks(chunk.hidden, tile.rows, tile.depth), _blocks(weight, tile.columns, tile.depth), bias,
        chunk.cells, chunk.labels, chunk.listed, norms, blank_scores, label_scores, chunk.first, units, classes, blank,
        **_options(tile, weight),
    )  # fmt: skip


@triton.jit(do_not_specialize=["listed", "first", "blank"])
def _logit_gradient(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, cells: tl.tensor, labels: tl.tensor, listed: tl.tensor,
    norms: tl.tensor, by_blank: tl.tensor, by_label: tl.tensor, out: tl.tensor,
    first: int, units: int, classes: int, blank: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0) * ROWS
    if top < tl.load(listed) - first:
        row, v = top + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        cell, label = tl.load(cells + row), tl.load(labels + row)[:, None]
        norm = tl.load(norms + cell, cell >= 0, -LOG_ZERO)[:, None]
        blank_share = tl.load(by_blank + cell, cell >= 0, 0)[:, None]
        label_share = tl.load(by_label + cell, cell >= 0, 0)[:, None]
        for left in range(0, classes, COLUMNS):
            x = _logits(hidden, weight, bias, top, left, units, classes, ROWS, COLUMNS, DEPTH, PRECISION)
            taken = tl.where(v == blank - left, blank_share, tl.where(v == label - left, label_share, 0.0))
            out.store([top, left], (tl.exp2(x - norm) * (blank_share + label_share) - taken).to(out.dtype))


def logit_gradient(
    chunk: Chunk, weight: Tensor, bias: Tensor, blank: int,
    norms: Tensor, by_blank: Tensor, by_label: Tensor, out: Tensor,
) -> None:  # fmt: skip
    tile, (classes, units) = _tile("logits", weight), weight.shape
    _logit_gradient[len(out) // tile.rows,](
        _blocks(chunk.hidden, tile.rows, tile.depth), _blocks(weight, tile.columns, tile.depth), bias,
        chunk.cells, chunk.labels, chunk.listed, norms, by_blank, by_label, _blocks(out, tile.rows, tile.columns),
        chunk.first, units, classes, blank, **_options(tile, weight),
    )  # fmt: skip


@triton.jit(do_not_specialize=["listed", "first", "capacity"])
def _weight_gradient(
    d_logits: tl.tensor, hidden: tl.tensor, listed: tl.tensor, d_weight: tl.tensor, d_bias: tl.tensor,
    first: int, capacity: int, units: int, classes: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program a tile of the weight and share of the rows. The bias is the weight of a unit that is always 1."""
    left, top, share = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS, tl.program_id(2)
    rows = tl.minimum(tl.maximum(tl.load(listed) - first, 0), capacity).to(tl.int32)
    if share * DEPTH < rows:
        total, sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, 16), tl.float32)
        ones = tl.full((DEPTH, 16), 1, tl.float32).to(hidden.dtype)
        for row in range(share * DEPTH, rows, tl.num_programs(2) * DEPTH):
            gradient = d_logits.load([row, top]).T
            total = tl.dot(gradient, hidden.load([row, left]), total, input_precision=PRECISION)
            sums = tl.dot(gradient, ones, sums, input_precision=PRECISION)
        v, h = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, COLUMNS))[None, :]
        place, inside = share.to(tl.int64) * classes + v, v < classes
        # Each address has one writer, so these additions happen in a fixed order.
        tl.atomic_add(d_weight + place * units + h, total, inside & (h < units), sem="relaxed")
        tl.atomic_add(d_bias + place, tl.sum(sums, 1)[:, None] / 16, inside & (left == 0), sem="relaxed")


def zero_shares(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight's and the bias's gradients, in as many shares as keep every multiprocessor busy."""
    tile, (classes, units) = _tile("weight", weight), weight.shape
    programs = _hardware(weight.device)[0] * 8 // tile.warps
    shares = max(1, programs // (triton.cdiv(classes, tile.rows) * triton.cdiv(units, tile.columns)))
    return weight.new_zeros(shares, classes, units, dtype=torch.float32), weight.new_zeros(
        shares, classes, dtype=torch.float32
    )


def add_weight_gradient(chunk: Chunk, d_logits: Tensor, d_weight: Tensor, d_bias: Tensor) -> None:
    tile, (shares, classes, units) = _tile("weight", d_logits), d_weight.shape
    _weight_gradient[triton.cdiv(units, tile.columns), triton.cdiv(classes, tile.rows), shares](
        _blocks(d_logits, tile.depth, tile.rows), _blocks(chunk.hidden, tile.depth, tile.columns), chunk.listed,
        d_weight, d_bias, chunk.first, len(d_logits), units, classes, **_options(tile, d_logits),
    )  # fmt: skip


@triton.jit(do_not_specialize=["listed", "first"])
def _hidden_gradient(
    d_logits: tl.tensor, weight: tl.tensor, hidden: tl.tensor, listed: tl.tensor, first: int, units: int, classes: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    strips = tl.cdiv(units, COLUMNS)
    top, left = tl.program_id(0) // strips * ROWS, tl.program_id(0) % strips * COLUMNS
    if top < tl.load(listed) - first:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for v in range(0, classes, DEPTH):
            total = tl.dot(d_logits.load([top, v]), weight.load([v, left]), total, input_precision=PRECISION)
        active = hidden.load([top, left]).to(tl.float32) > 0
        hidden.store([top, left], tl.where(active, total, 0.0).to(hidden.dtype))


def hidden_gradient(chunk: Chunk, d_logits: Tensor, weight: Tensor) -> None:
    """Overwrite `chunk.hidden` with its gradient, which is 0 where the ReLU or dropout gave 0."""
    tile, (classes, units) = _tile("hidden", weight), weight.shape
    _hidden_gradient[len(d_logits) // tile.rows * triton.cdiv(units, tile.columns),](
        _blocks(d_logits, tile.rows, tile.depth), _blocks(weight, tile.depth, tile.columns),
        _blocks(chunk.hidden, tile.rows, tile.columns), chunk.listed, chunk.first, units, classes,
        **_options(tile, weight),
    )  # fmt: skip
