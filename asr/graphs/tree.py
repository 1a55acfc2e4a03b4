"""Builds the context tree, which says what pdfs a phone emits after each other phone."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from asr.graphs.phone_lm import Counts
from asr.graphs.pronouncer import NO_PHONE, NOISE

UNSEEN = -1  # in the tree, for a phone that the training text lacks


def tie_by_count(bigrams: Counts, phones: int, biphones: bool, max_pdfs: int, min_count: float) -> NDArray:
    """Return the tree: a table that gives, at [previous phone, phone], the pdf of the phone's first frame.

    The phone's further frames use the next pdf, so pdfs come in pairs. Every phone has one pair, even beyond
    `max_pdfs`. With `biphones`, its most frequent left contexts then get pairs of their own. The contexts that stay
    tied must keep `min_count` occurrences too, so that their pair, which also serves unseen contexts, is well trained.
    """
    tied_counts: dict[int, float] = defaultdict(float)
    for following in bigrams.values():
        for phone, count in following.items():
            tied_counts[phone] += count
    pdfs = 2 * len(tied_counts)
    tree = np.full((phones, phones), UNSEEN, np.int32)
    tree[:, sorted(tied_counts)] = np.arange(0, pdfs, 2)
    if not biphones:
        return tree
    counts = {(before, phone): count for (before,), each in bigrams.items() for phone, count in each.items()}
    for before, phone in sorted(counts, key=lambda biphone: (-counts[biphone], biphone)):
        count = counts[before, phone]
        is_speech_in_context = phone > NOISE and before != NO_PHONE
        if is_speech_in_context and min(count, tied_counts[phone] - count) >= min_count and pdfs + 2 <= max_pdfs:
            tree[before, phone] = pdfs
            pdfs += 2
            tied_counts[phone] -= count
    return tree
