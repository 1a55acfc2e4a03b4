"""Aligns tokens as Kaldi's align-text does, which breaks ties differently from compute-wer.

The edit-distance table has a row for each reference token and a column for each hypothesis token. For the characters of
a long recording that is ten billion cells, so only one block of rows is held at a time.
"""

import math
from collections.abc import Sequence

import numba
import numpy as np
from numpy.typing import NDArray

from asr.scoring.error_rate import encode

GAP = "***"
_FEWEST_ROWS_IN_A_BLOCK = 512  # so that an ordinary utterance is one block, and its table is filled only once
_DIAGONAL, _DELETION, _INSERTION = 0, 1, 2


@numba.njit(cache=True, nogil=True)
def _fill_block(
    ref: NDArray, hyp: NDArray, costs_above: NDArray, substitution: int, gap: int
) -> tuple[NDArray, NDArray]:
    """Fill the rows of the tokens `ref`, given the costs in the row above them.

    Return the cheapest move into each of their cells, and the costs in their last row.
    """
    moves = np.empty((ref.size, hyp.size + 1), np.uint8)
    moves[:, 0] = _DELETION
    costs = costs_above[: hyp.size + 1].copy()
    for row in range(ref.size):
        corner = costs[0]
        left = corner + gap
        costs[0] = left
        for column in range(1, hyp.size + 1):
            above = costs[column]
            diagonal = corner + substitution * (ref[row] != hyp[column - 1])
            from_above = min(diagonal, above + gap)
            move = _DELETION if from_above < diagonal else _DIAGONAL
            moves[row, column] = _INSERTION if left + gap < from_above else move
            left = min(from_above, left + gap)
            costs[column] = left
            corner = above
    return moves, costs


def align(ref: Sequence[str], hyp: Sequence[str], substitution: int = 1, gap: int = 1) -> list[tuple[str, str, str]]:
    """Align two token sequences, as a list of (reference token, hypothesis token, kind).

    The kind is C for correct, S for a substitution, I for an insertion or D for a deletion. The path is traced back
    from the end, and on a tie prefers the diagonal, then a deletion, then an insertion. `substitution` is the cost of
    a substitution, and `gap` that of an insertion or a deletion.
    """
    numbers: dict[str, int] = {}
    ref_numbers = np.array(encode(ref, numbers), dtype=np.int32)
    hyp_numbers = np.array(encode(hyp, numbers), dtype=np.int32)

    # A cost takes four bytes and a move one. Blocks of this size make the kept costs and one block's moves equal.
    block_rows = max(_FEWEST_ROWS_IN_A_BLOCK, 2 * math.isqrt(len(ref)))
    starts = range(0, len(ref), block_rows)
    costs_above = [gap * np.arange(len(hyp) + 1, dtype=np.int32)]
    for start in starts[:-1]:
        block = ref_numbers[start : start + block_rows]
        costs_above.append(_fill_block(block, hyp_numbers, costs_above[-1], substitution, gap)[1])

    backwards = []
    row = len(ref)
    column = len(hyp)
    for start in reversed(starts):
        moves = _fill_block(ref_numbers[start:row], hyp_numbers[:column], costs_above.pop(), substitution, gap)[0]
        while row > start:
            move = moves[row - 1 - start, column]
            if move == _DIAGONAL:
                row -= 1
                column -= 1
                backwards.append((ref[row], hyp[column], "C" if ref[row] == hyp[column] else "S"))
            elif move == _DELETION:
                row -= 1
                backwards.append((ref[row], GAP, "D"))
            else:
                column -= 1
                backwards.append((GAP, hyp[column], "I"))
    leading_insertions = [(GAP, token, "I") for token in hyp[:column]]
    return leading_insertions + backwards[::-1]
