"""Consensus decoding (Mangu et al., 2000), which aims at the fewest wrong words rather than the likeliest sentence.

Paths are drawn from the lattice and aligned with the best one. They then vote on each of its words, and on each gap
beside a word. Such a place is a slot: slot 2i + 1 is word i of the best path, and slot 2i is the gap before it.
"""

from collections import Counter
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from asr.search.lattice import Lattice

_PATHS = 64
_NO_WORD = 0
_SKIP_COST = 1.001  # of a word that gets no slot; a little more than one that fills a gap, so that gaps are filled


class Vote(NamedTuple):
    """The word that has won a slot, and the share of the paths that voted for it."""

    slot: int
    label: int
    share: float


def consensus(lattice: Lattice, acoustic_scale: float, word_penalty: float, kinds: NDArray) -> list[Vote]:
    """Return the words that win their slots, in order. The same lattice always gives the same result.

    `kinds` maps each word's label to a number, which is 0 only for label 0. Labels of the same kind pool their votes.
    """
    best = np.array(lattice.best_words(acoustic_scale, word_penalty), np.int64)
    slots = np.full(2 * len(best) + 1, _NO_WORD, np.int64)
    slots[1::2] = kinds[best]
    paths = draw_paths(lattice, acoustic_scale, word_penalty, _PATHS)
    ballots = np.stack([_align(slots, path, kinds) for path in paths], axis=1)
    votes = []
    for slot in np.flatnonzero(ballots.any(axis=1)).tolist():
        labels = ballots[slot]
        [(kind, count)] = Counter(kinds[labels].tolist()).most_common(1)
        if kind != _NO_WORD:
            [(label, _)] = Counter(labels[kinds[labels] == kind].tolist()).most_common(1)
            votes.append(Vote(slot, label, count / len(paths)))
    return votes


def draw_paths(lattice: Lattice, acoustic_scale: float, word_penalty: float, count: int) -> list[NDArray]:
    """Return the words of `count` paths, each drawn with its posterior probability, from a fixed seed."""
    links = lattice.links
    nodes = len(lattice.final)
    posteriors = np.nan_to_num(lattice.posteriors(acoustic_scale, word_penalty, temperature=1.0))
    visits = np.bincount(links["target"], posteriors, nodes).astype(float)
    visits[0] = 1.0
    by_source = links["source"].argsort(kind="stable")
    first_out = np.searchsorted(links["source"][by_source], np.arange(nodes + 1))
    sorted_links = links[by_source]
    sorted_posteriors = posteriors[by_source]
    generator = np.random.default_rng(0)
    return [_draw_path(sorted_links, sorted_posteriors, first_out, visits, generator) for _ in range(count)]


@numba.njit(cache=True, nogil=True)
def _draw_path(
    links: NDArray, posteriors: NDArray, first_out: NDArray, visits: NDArray, generator: np.random.Generator
) -> NDArray:
    """Walk from the start. What a node's links leave over of its `visits` is the chance that a path ends there."""
    words: list[np.int64] = []
    node = 0
    while True:
        remaining = generator.random() * visits[node]
        index = first_out[node]
        while index < first_out[node + 1] and remaining >= posteriors[index]:
            remaining -= posteriors[index]
            index += 1
        if index == first_out[node + 1]:
            return np.array(words, np.int64)
        if links[index]["word"] != _NO_WORD:
            words.append(np.int64(links[index]["word"]))
        node = links[index]["target"]


@numba.njit(cache=True, nogil=True)
def _align(slots: NDArray, path: NDArray, kinds: NDArray) -> NDArray:
    """Return the label of the path that each slot gets, by the fewest edits. Leaving a gap empty costs nothing."""
    costs = np.empty((len(slots) + 1, len(path) + 1))
    costs[0] = _SKIP_COST * np.arange(len(path) + 1)
    for slot in range(len(slots)):
        empty_cost = slots[slot] != _NO_WORD
        costs[slot + 1, 0] = costs[slot, 0] + empty_cost
        for word in range(len(path)):
            filled = costs[slot, word] + (slots[slot] != kinds[path[word]])
            left_empty = costs[slot, word + 1] + empty_cost
            costs[slot + 1, word + 1] = min(filled, left_empty, costs[slot + 1, word] + _SKIP_COST)

    ballot = np.full(len(slots), _NO_WORD, np.int64)
    slot = len(slots)
    word = len(path)
    while slot and word:
        if costs[slot, word] == costs[slot - 1, word - 1] + (slots[slot - 1] != kinds[path[word - 1]]):
            slot -= 1
            word -= 1
            ballot[slot] = path[word]
        elif costs[slot, word] == costs[slot - 1, word] + (slots[slot - 1] != _NO_WORD):
            slot -= 1
        else:
            word -= 1
    return ballot
