"""Which pdfs a phone emits after each other phone."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from asr.graphs.phone_lm import Counts
from asr.graphs.pronouncer import NO_PHONE, NOISE

UNSEEN = -1


def tie_by_count(bigrams: Counts, phones: int, biphones: bool, max_pdfs: int, min_count: float) -> NDArray:
    """[previous phone, phone] -> the pdf of the phone's first frame; that of its further frames is the next one.

    Each phone has one pair of pdfs, and its most frequent contexts split off with pairs of their own. What stays
    behind keeps `min_count` too, so the pair that serves unseen contexts is trained as well. Only splits
    are held to `max_pdfs`.
    """
    left: dict[int, float] = defaultdict(float)
    for following in bigrams.values():
        for phone, count in following.items():
            left[phone] += count
    tree, pdfs = np.full((phones, phones), UNSEEN, np.int32), 2 * len(left)
    tree[:, sorted(left)] = np.arange(0, pdfs, 2)
    contexts = [(-count, before, phone) for (before,), each in bigrams.items() for phone, count in each.items()]
    for negated, before, phone in sorted(contexts) if biphones else []:
        count = -negated
        if (
            phone > NOISE
            and before != NO_PHONE
            and min(count, left[phone] - count) >= min_count
            and pdfs + 2 <= max_pdfs
        ):
            tree[before, phone], pdfs = pdfs, pdfs + 2
            left[phone] -= count
    return tree
