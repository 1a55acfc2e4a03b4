"""The edit distance in Triton. Each program takes one pair, and computes each row of its table by a prefix minimum.

Cell j of a row is reached by deletions from some cell k <= j that was entered by an insertion or a
diagonal move, so it takes the k with the lowest cost - k. Under compute-wer's tie rule a later
insertion beats all before it, and a later diagonal loses to all before it. One int64 holds that
order: cost - k, then the tie rank, then the count of insertions as payload.
"""

import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import block_size, warps

MAX_BLOCK = 1024  # longer references are swept in strips of this many columns
_BIAS = tl.constexpr(2**20)
_PAYLOAD = tl.constexpr(2**20 - 1)


@triton.jit
def _minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def _key(cost: tl.tensor, column: tl.tensor, tie_rank: tl.tensor, inserted: tl.tensor) -> tl.tensor:
    return ((cost - column + _BIAS) << 41) | ((tie_rank + _BIAS) << 20) | inserted


@triton.jit
def _cost(key: tl.tensor, column: tl.tensor) -> tl.tensor:
    return (key >> 41) - _BIAS + column


@triton.jit(do_not_specialize=["ref_width", "hyp_width"])
def _count_edits(
    ref: tl.tensor, hyp: tl.tensor, ref_lengths: tl.tensor, hyp_lengths: tl.tensor, edges: tl.tensor, counts: tl.tensor,
    ref_width: int, hyp_width: int, BLOCK: tl.constexpr, STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    columns = tl.load(ref_lengths + b)
    rows = tl.load(hyp_lengths + b)
    lane = tl.arange(0, BLOCK)
    zero = columns * 0
    result = _key(rows, zero, zero, rows)
    for strip in range(tl.cdiv(columns, BLOCK).to(tl.int32)):
        column = (strip * BLOCK + 1 + lane).to(tl.int64)
        token = tl.load(ref + b * ref_width + column - 1, column <= columns, 0)
        row = _key(column, column, zero, zero)
        edge_above = _key(zero, zero, zero, zero)
        for i in range(rows.to(tl.int32)):
            edge = _key(zero + i + 1, zero, zero, zero + i + 1)
            if STRIPS:  # two buffers in turn, so that no strip overwrites what it reads
                edge = tl.where(strip > 0, tl.load(edges + (2 * b + strip % 2) * hyp_width + i), edge)
            corner = tl.where(lane == 0, edge_above, tl.gather(row, tl.maximum(lane - 1, 0), 0))
            diagonal = _cost(corner, column - 1) + (token != tl.load(hyp + b * hyp_width + i)).to(tl.int64)
            insertion = _cost(row, column) + 1
            entered = tl.where(
                diagonal < insertion,
                _key(diagonal, column, column, corner & _PAYLOAD),
                _key(insertion, column, -column, (row & _PAYLOAD) + 1),
            )
            row = tl.minimum(tl.associative_scan(entered, 0, _minimum), edge)
            edge_above = edge
            if STRIPS:
                tl.store(edges + (2 * b + (strip + 1) % 2) * hyp_width + i, tl.min(row, 0))
        result = tl.sum(tl.where(column == columns, row, 0), 0)
        tl.debug_barrier()
    inserted = result & _PAYLOAD
    deleted = inserted + columns - rows
    tl.store(counts + 3 * b, inserted)
    tl.store(counts + 3 * b + 1, deleted)
    tl.store(counts + 3 * b + 2, _cost(result, columns) - inserted - deleted)


def count_edits(ref: Tensor, hyp: Tensor, ref_lengths: Tensor, hyp_lengths: Tensor, counts: Tensor) -> None:
    """Store each pair's insertions, deletions and substitutions in `counts` (B, 3)."""
    block = block_size(ref.shape[1], MAX_BLOCK)
    strips = ref.shape[1] > block
    edges = ref.new_zeros(2 * hyp.numel() if strips else 1)
    _count_edits[len(ref),](
        ref, hyp, ref_lengths, hyp_lengths, edges, counts, ref.shape[1], hyp.shape[1],
        BLOCK=block, STRIPS=strips, num_warps=warps(block),
    )  # fmt: skip
