"""Puts another n-gram's scores into a lattice, in place of those of the graph that it came from.

Each node is copied for each history with which it is reached. As in Kaldi, what is taken out is the cost of the
cheapest way through the graph's n-gram, which may back off even where it has a longer n-gram.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from asr.search.lattice import LINK, Lattice, incoming_links, topological_order
from asr.text.ngrams import END, START, NgramModel
from asr.text.trie import ABSENT, ROOT, Trie, as_int, child, next_history, word_score

MOST_HISTORIES = 64  # at one node
_FULL = -1  # what the compiled code returns if its arrays are too small
_LN_10 = math.log(10)
_ROUNDING = 1e-4
# A node with the history of the new n-gram, the longest history of the old one, and the cost of the best path to it.
_COPY = np.dtype([("new", "i8"), ("old", "i8"), ("cost", "f8")])


class _Models(NamedTuple):
    """The two n-grams. `numbers` and `marks` have a column for the old one, and one for the new."""

    old: Trie
    new: Trie
    numbers: NDArray  # the word of each label
    shares: NDArray  # log10 of each label's share of its word in the new n-gram
    marks: NDArray  # the words <s> and </s>


class _Expanded(NamedTuple):
    """The arrays that hold a lattice's copied nodes and links."""

    copies: NDArray
    ways: NDArray  # for each copy, see `_follow_old`
    ranges: NDArray  # the first and the stop of each node's copies
    links: NDArray
    originals: NDArray  # the link that each link is a copy of


class Rescorer:
    """Rescores the lattices of one graph.

    A word that the new n-gram lacks gets an equal share of the probability of <unk>, or of the rarest word.

    Args:
        labels: The word of each of the graph's output labels.
        old: The n-gram that the graph was built from.
        new: The n-gram that takes its place.
    """

    def __init__(self, labels: list[str], old: NgramModel, new: NgramModel) -> None:
        self._old_order = old.order
        self.missing_words = [word for word in old.words if word not in new.numbers]
        unknown = new.numbers[new.unknown_word] if new.unknown_word else ABSENT
        numbers = np.array([(old.numbers.get(word, ABSENT), new.numbers.get(word, unknown)) for word in labels])
        share = -math.log10(max(1, len(self.missing_words))) + (0.0 if new.unknown_word else new.rarest_score)
        shares = np.array([0.0 if word in new.numbers else share for word in labels])
        marks = np.array([(old.numbers[mark], new.numbers[mark]) for mark in (START, END)])
        self._models = _Models(old.trie, new.trie, numbers, shares, marks)

    def rescore(self, lattice: Lattice, beam: float) -> Lattice:
        """Return the rescored lattice.

        At each node it keeps the best `MOST_HISTORIES` histories, if they cost at most `beam` more than the best one.
        """
        nodes = len(lattice.final)
        by_target, firsts = incoming_links(lattice.links, nodes)
        order = topological_order(lattice.links, nodes)
        link_count = _FULL
        capacity = MOST_HISTORIES + len(lattice.links)
        while link_count == _FULL:
            capacity *= 4
            result = _Expanded(
                copies=np.zeros(capacity, _COPY),
                ways=np.empty((capacity, self._old_order)),
                ranges=np.zeros((nodes, 2), np.int64),
                links=np.empty(capacity, LINK),
                originals=np.empty(capacity, np.int64),
            )
            link_count = _expand(lattice.links, by_target, firsts, order, self._models, float(beam), result)
        final = np.repeat(lattice.final[order], np.diff(result.ranges[order]).ravel())
        if lattice.complete:
            _end_sentences(self._models, result, final)
        originals = result.originals[:link_count]
        sequence = originals.argsort(kind="stable")
        bounds = np.searchsorted(originals[sequence], lattice.bounds)
        return Lattice(result.links[sequence], bounds, final, lattice.complete)


@numba.njit(cache=True, nogil=True)
def _follow_old(old: Trie, history: int, before: NDArray, word: int, after: NDArray) -> tuple[int, float]:
    """Follow a word along every way through the graph's n-gram. Return the next history, and the best way's gain.

    `before` holds log10 of the best way to `history`, to its suffix, and so on down to the root, each relative to the
    best of them. `after` is filled with the same for the next history.
    """
    longest = next_history(old, history, word)
    for place in range(len(after)):
        after[place] = -np.inf
    score = -np.inf
    for level in range(len(before)):
        score = max(score, before[level])
        found = child(old, history, word)
        if found != ABSENT:
            target = next_history(old, history, word)
            place = 0
            shorter = longest
            while shorter != target:
                shorter = as_int(old.suffix[shorter])
                place += 1
            after[place] = max(after[place], score + old.score[found])
        if history == ROOT:
            break
        score += old.backoff[history]
        history = as_int(old.suffix[history])
    best = -np.inf
    for place in range(len(after)):
        best = max(best, after[place])
    # Backing off now makes ways that are equally good look the same, so that their copies merge.
    shorter = longest
    for place in range(len(after)):
        after[place] -= best
        if place and shorter != ROOT:
            after[place] = max(after[place], after[place - 1] + old.backoff[shorter])
            shorter = as_int(old.suffix[shorter])
    return longest, best


@numba.njit(cache=True, nogil=True)
def _expand(
    links: NDArray, by_target: NDArray, firsts: NDArray, order: NDArray, models: _Models, beam: float, result: _Expanded
) -> int:
    """Fill `result`, node by node, and return its number of links."""
    copies, ways, ranges, expanded, originals = result
    copies[0]["old"] = next_history(models.old, as_int(ROOT), models.marks[0, 0])
    copies[0]["new"] = next_history(models.new, as_int(ROOT), models.marks[0, 1])
    for level in range(ways.shape[1]):
        ways[0, level] = -np.inf if level else 0.0
    ranges[0, 1] = 1
    end = as_int(1)
    link_count = as_int(0)
    for node in order[1:]:
        begin = end
        first_link = link_count
        for index in by_target[firsts[node] : firsts[node + 1]]:
            link = links[index]
            if max(end, link_count) + MOST_HISTORIES >= len(copies):
                return _FULL
            for source in range(ranges[link["source"], 0], ranges[link["source"], 1]):
                _move(copies, ways, source, end)
                graph = np.float64(link["graph"])
                if link["word"]:
                    graph += _follow_word(models, link["word"], copies[end], ways[source], ways[end])
                copies[end]["cost"] += graph + link["acoustic"]
                target = _first_alike(copies, ways, begin, end)
                copies[target]["cost"] = min(copies[target]["cost"], copies[end]["cost"])
                end = max(end, target + 1)
                expanded[link_count] = link
                expanded[link_count]["source"] = source
                expanded[link_count]["target"] = target
                expanded[link_count]["graph"] = graph
                originals[link_count] = index
                link_count += 1
        if end - begin > 1:
            end, link_count = _prune(result, begin, end, first_link, link_count, beam)
        ranges[node, 0] = begin
        ranges[node, 1] = end
    return int(link_count)


@numba.njit(cache=True, nogil=True)
def _follow_word(models: _Models, label: int, copy: Any, ways_before: NDArray, ways_after: NDArray) -> float:
    """Move a copy's histories on by one word, and return how much more that word costs under the new n-gram."""
    copy["old"], gain = _follow_old(models.old, copy["old"], ways_before, models.numbers[label, 0], ways_after)
    score = models.shares[label]
    word = models.numbers[label, 1]
    if word == ABSENT:
        copy["new"] = ROOT
    else:
        score += word_score(models.new, copy["new"], word)
        copy["new"] = next_history(models.new, copy["new"], word)
    return float(_LN_10 * (gain - score))


@numba.njit(cache=True, nogil=True)
def _end_sentences(models: _Models, result: _Expanded, final: NDArray) -> None:
    """Put the new n-gram's cost of </s> into the copies' final costs."""
    unused = result.ways[len(final)]
    for place in range(len(final)):
        if final[place] < np.inf:
            copy = result.copies[place]
            _, gain = _follow_old(models.old, copy["old"], result.ways[place], models.marks[1, 0], unused)
            final[place] += _LN_10 * (gain - word_score(models.new, copy["new"], models.marks[1, 1]))


@numba.njit(cache=True, nogil=True)
def _move(copies: NDArray, ways: NDArray, source: int, target: int) -> None:
    copies[target] = copies[source]
    for level in range(ways.shape[1]):
        ways[target, level] = ways[source, level]


@numba.njit(cache=True, nogil=True)
def _first_alike(copies: NDArray, ways: NDArray, begin: int, last: int) -> int:
    """Return the first copy from `begin` that has the same future as the one at `last`."""
    for place in range(begin, last):
        is_alike = copies[place]["new"] == copies[last]["new"] and copies[place]["old"] == copies[last]["old"]
        level = 0
        while is_alike and level < ways.shape[1]:
            is_alike = ways[last, level] - _ROUNDING <= ways[place, level] <= ways[last, level] + _ROUNDING
            level += 1
        if is_alike:
            return place
    return last


@numba.njit(cache=True, nogil=True)
def _prune(result: _Expanded, begin: int, end: int, first_link: int, stop: int, beam: float) -> tuple[int, int]:
    """Drop a node's worst copies, and the links into them. Return where its copies and its links now end."""
    copies, ways, _, links, originals = result
    best = np.inf
    for place in range(begin, end):
        best = min(best, copies[place]["cost"])
    kept_end = begin
    new_places = np.empty(end - begin, np.int64)
    for place in range(begin, end):
        cost = copies[place]["cost"]
        better = 0
        for other in range(begin, end if end - begin > MOST_HISTORIES else begin):
            better += copies[other]["cost"] < cost or (copies[other]["cost"] == cost and other < place)
        new_places[place - begin] = ABSENT
        if cost <= best + beam and better < MOST_HISTORIES:
            new_places[place - begin] = kept_end
            kept_end += 1
    for place in range(begin, end):
        if new_places[place - begin] != ABSENT:
            _move(copies, ways, place, new_places[place - begin])
    link_count = first_link
    for index in range(first_link, stop):
        target = new_places[links[index]["target"] - begin]
        if target != ABSENT:
            links[link_count] = links[index]
            links[link_count]["target"] = target
            originals[link_count] = originals[index]
            link_count += 1
    return kept_end, link_count
