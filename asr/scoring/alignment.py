"""Aligns tokens as Kaldi's align-text does, which breaks ties differently from compute-wer."""

from collections.abc import Sequence

import numba
import numpy as np
from numpy.typing import NDArray

from asr.scoring.error_rate import encode

GAP = "***"
MAX_CELLS = 2**32  # the table of moves takes one byte for each cell
_DIAGONAL, _DELETION, _INSERTION = 0, 1, 2


@numba.njit(cache=True, nogil=True)
def _moves(ref: NDArray, hyp: NDArray) -> NDArray:
    """Fill the edit-distance table, and return the cheapest move into each of its cells."""
    moves = np.empty((ref.size + 1, hyp.size + 1), np.uint8)
    moves[:, 0] = _DELETION
    moves[0, :] = _INSERTION
    cost = np.arange(hyp.size + 1)
    for i in range(1, ref.size + 1):
        corner = cost[0]
        cost[0] = i
        for j in range(1, hyp.size + 1):
            best = corner if ref[i - 1] == hyp[j - 1] else corner + 1
            move = _DIAGONAL
            if cost[j] + 1 < best:
                best = cost[j] + 1
                move = _DELETION
            if cost[j - 1] + 1 < best:
                best = cost[j - 1] + 1
                move = _INSERTION
            corner = cost[j]
            cost[j] = best
            moves[i, j] = move
    return moves


def align(ref: Sequence[str], hyp: Sequence[str]) -> list[tuple[str, str, str]]:
    """Align two token sequences, as a list of (reference token, hypothesis token, kind).

    The kind is C for correct, S for a substitution, I for an insertion or D for a deletion. The path is traced back
    from the end, and on a tie prefers the diagonal, then a deletion, then an insertion.
    """
    numbers: dict[str, int] = {}
    moves = _moves(*(np.array(encode(tokens, numbers), dtype=np.int64) for tokens in (ref, hyp)))
    columns = []
    i, j = len(ref), len(hyp)
    while i or j:
        if moves[i, j] == _DIAGONAL:
            i -= 1
            j -= 1
            columns.append((ref[i], hyp[j], "C" if ref[i] == hyp[j] else "S"))
        elif moves[i, j] == _DELETION:
            i -= 1
            columns.append((ref[i], GAP, "D"))
        else:
            j -= 1
            columns.append((GAP, hyp[j], "I"))
    return columns[::-1]
