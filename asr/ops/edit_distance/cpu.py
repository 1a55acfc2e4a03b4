"""numba kernel: one row of the table at a time."""

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@numba.njit(cache=True, nogil=True)
def _count_edits(ref: NDArray, hyp: NDArray, ref_lengths: NDArray, hyp_lengths: NDArray, counts: NDArray) -> None:
    # Deletions follow from insertions and the lengths, and substitutions from the cost.
    cost, inserted = np.empty(ref.shape[1] + 1, np.int64), np.empty(ref.shape[1] + 1, np.int64)
    for b in range(ref.shape[0]):
        last = ref_lengths[b]
        for j in range(last + 1):
            cost[j], inserted[j] = j, 0
        for i in range(hyp_lengths[b]):
            corner_cost, corner_inserted = cost[0], inserted[0]
            cost[0] = inserted[0] = i + 1
            for j in range(1, last + 1):
                best, count = cost[j] + 1, inserted[j] + 1
                if cost[j - 1] + 1 < best:
                    best, count = cost[j - 1] + 1, inserted[j - 1]
                diagonal = corner_cost + (ref[b, j - 1] != hyp[b, i])
                if diagonal < best:
                    best, count = diagonal, corner_inserted
                corner_cost, corner_inserted = cost[j], inserted[j]
                cost[j], inserted[j] = best, count
        deleted = inserted[last] + last - hyp_lengths[b]
        counts[b, 0], counts[b, 1], counts[b, 2] = inserted[last], deleted, cost[last] - inserted[last] - deleted


def count_edits(ref: Tensor, hyp: Tensor, ref_lengths: Tensor, hyp_lengths: Tensor, counts: Tensor) -> None:
    _count_edits(*(x.numpy() for x in (ref, hyp, ref_lengths, hyp_lengths, counts)))
