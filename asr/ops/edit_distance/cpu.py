"""The edit distance in numba, which keeps only one row of the table at a time."""

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@numba.njit(cache=True, nogil=True)
def _count_edits(ref: NDArray, hyp: NDArray, ref_lengths: NDArray, hyp_lengths: NDArray, counts: NDArray) -> None:
    # A cell holds only its cost and its insertions, since the other two counts follow from those and the lengths.
    cost = np.empty(ref.shape[1] + 1, np.int64)
    insertions = np.empty(ref.shape[1] + 1, np.int64)
    for b in range(ref.shape[0]):
        last = ref_lengths[b]
        for j in range(last + 1):
            cost[j] = j
            insertions[j] = 0
        for i in range(hyp_lengths[b]):
            corner_cost = cost[0]
            corner_insertions = insertions[0]
            cost[0] = i + 1
            insertions[0] = i + 1
            for j in range(1, last + 1):
                best_cost = cost[j] + 1  # by an insertion
                best_insertions = insertions[j] + 1
                if cost[j - 1] + 1 < best_cost:  # by a deletion
                    best_cost = cost[j - 1] + 1
                    best_insertions = insertions[j - 1]
                diagonal_cost = corner_cost + (0 if ref[b, j - 1] == hyp[b, i] else 1)
                if diagonal_cost < best_cost:  # by a match or a substitution
                    best_cost = diagonal_cost
                    best_insertions = corner_insertions
                corner_cost = cost[j]
                corner_insertions = insertions[j]
                cost[j] = best_cost
                insertions[j] = best_insertions
        deletions = insertions[last] + last - hyp_lengths[b]
        counts[b, 0] = insertions[last]
        counts[b, 1] = deletions
        counts[b, 2] = cost[last] - insertions[last] - deletions


def count_edits(ref: Tensor, hyp: Tensor, ref_lengths: Tensor, hyp_lengths: Tensor, counts: Tensor) -> None:
    """Fill `counts` (B, 3) with each pair's insertions, deletions and substitutions."""
    _count_edits(*(x.numpy() for x in (ref, hyp, ref_lengths, hyp_lengths, counts)))
