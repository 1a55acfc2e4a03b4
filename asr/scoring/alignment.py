"""Token alignment as Kaldi's align-text makes it. Its ties break differently from compute-wer's."""

from collections.abc import Sequence

import numba
import numpy as np
from numpy.typing import NDArray

from asr.scoring.error_rate import encode

GAP = "***"
MAX_CELLS = 2**32  # the table takes a byte a cell
_DIAGONAL, _DELETION, _INSERTION = 0, 1, 2


@numba.njit(cache=True, nogil=True)
def _moves(ref: NDArray, hyp: NDArray) -> NDArray:
    moves = np.empty((ref.size + 1, hyp.size + 1), np.uint8)
    moves[:, 0] = _DELETION
    moves[0, :] = _INSERTION
    cost = np.arange(hyp.size + 1)
    for i in range(1, ref.size + 1):
        corner, cost[0] = cost[0], i
        for j in range(1, hyp.size + 1):
            best, move = corner + (ref[i - 1] != hyp[j - 1]), _DIAGONAL
            if cost[j] + 1 < best:
                best, move = cost[j] + 1, _DELETION
            if cost[j - 1] + 1 < best:
                best, move = cost[j - 1] + 1, _INSERTION
            corner, cost[j], moves[i, j] = cost[j], best, move
    return moves


def align(ref: Sequence[str], hyp: Sequence[str]) -> list[tuple[str, str, str]]:
    """Columns of (reference token, hypothesis token, C, S, I or D).

    Traced back from the end, preferring the diagonal, then deletion, then insertion.
    """
    numbers: dict[str, int] = {}
    moves = _moves(*(np.array(encode(tokens, numbers), dtype=np.int64) for tokens in (ref, hyp)))
    columns = []
    i, j = len(ref), len(hyp)
    while i or j:
        if moves[i, j] == _DIAGONAL:
            i, j = i - 1, j - 1
            columns.append((ref[i], hyp[j], "C" if ref[i] == hyp[j] else "S"))
        elif moves[i, j] == _DELETION:
            i -= 1
            columns.append((ref[i], GAP, "D"))
        else:
            j -= 1
            columns.append((GAP, hyp[j], "I"))
    return columns[::-1]
