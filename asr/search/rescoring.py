"""Puts another n-gram's scores into a lattice, in place of those of the graph that it came from.

Each node is copied for each history with which it is reached. As in Kaldi, what is taken out is the cost of the
cheapest way through the graph's n-gram, which may back off even where it has a longer n-gram.
"""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from asr.search.lattice import LINK, Lattice, incoming_links, topological_order
from asr.text.ngrams import END, START, NgramModel
from asr.text.trie import ABSENT, ROOT, Trie, child, next_history, word_score

MOST_HISTORIES = 64  # at one node
_LN_10 = math.log(10)
_ROUNDING = 1e-4
# A node with the history of the new n-gram, the longest history of the old one, and the cost of the best path to it.
_COPY = np.dtype([("new", "i8"), ("old", "i8"), ("cost", "f8")])


class Rescorer:
    """Rescores the lattices of one graph.

    A word that the new n-gram lacks gets an equal share of the probability of <unk>, or of the rarest word.

    Args:
        labels: The word of each of the graph's output labels.
        old: The n-gram that the graph was built from.
        new: The n-gram that takes its place.
    """

    def __init__(self, labels: list[str], old: NgramModel, new: NgramModel) -> None:
        self._old = old
        self._new = new
        self.missing_words = [word for word in old.words if word not in new.numbers]
        unknown = new.numbers[new.unknown_word] if new.unknown_word else ABSENT
        self._numbers = np.array([(old.numbers.get(word, ABSENT), new.numbers.get(word, unknown)) for word in labels])
        share = -math.log10(max(1, len(self.missing_words))) + (0.0 if new.unknown_word else new.rarest_score)
        self._shares = np.array([0.0 if word in new.numbers else share for word in labels])
        self._marks = np.array([(old.numbers[mark], new.numbers[mark]) for mark in (START, END)])

    def rescore(self, lattice: Lattice, beam: float) -> Lattice:
        """Return the rescored lattice.

        At each node it keeps the best `MOST_HISTORIES` histories, if they cost at most `beam` more than the best one.
        """
        nodes = len(lattice.final)
        links, originals, final = _expand(
            lattice.links,
            *incoming_links(lattice.links, nodes),
            topological_order(lattice.links, nodes),
            lattice.final,
            lattice.complete,
            self._old.trie,
            self._old.order,
            self._new.trie,
            self._numbers,
            self._shares,
            self._marks,
            float(beam),
        )
        order = originals.argsort(kind="stable")
        return Lattice(links[order], np.searchsorted(originals[order], lattice.bounds), final, lattice.complete)


@numba.njit(cache=True, nogil=True)
def _follow_old(old: Trie, history: int, before: NDArray, word: int, after: NDArray) -> tuple[int, float]:
    """Follow a word along every way through the graph's n-gram. Return the next history, and the best way's gain.

    `before` holds log10 of the best way to `history`, to its suffix, and so on down to the root, each relative to the
    best of them. `after` is filled with the same for the next history.
    """
    longest = next_history(old, history, word)
    after[:] = -np.inf
    score = -np.inf
    for level in range(len(before)):
        score = max(score, before[level])
        found = child(old, history, word)
        if found != ABSENT:
            target = next_history(old, history, word)
            place = 0
            shorter = longest
            while shorter != target:
                shorter = np.int64(old.suffix[shorter])
                place += 1
            after[place] = max(after[place], score + old.score[found])
        if history == ROOT:
            break
        score += old.backoff[history]
        history = np.int64(old.suffix[history])
    best = -np.inf
    for place in range(len(after)):
        best = max(best, after[place])
    # Backing off now makes ways that are equally good look the same, so that their copies merge.
    shorter = longest
    for place in range(len(after)):
        after[place] -= best
        if place and shorter != ROOT:
            after[place] = max(after[place], after[place - 1] + old.backoff[shorter])
            shorter = np.int64(old.suffix[shorter])
    return longest, best


@numba.njit(cache=True, nogil=True)
def _expand(
    links: NDArray, by_target: NDArray, firsts: NDArray, order: NDArray, final: NDArray, complete: bool,
    old: Trie, old_order: int, new: Trie, numbers: NDArray, shares: NDArray, marks: NDArray, beam: float,
) -> tuple[NDArray, NDArray, NDArray]:  # fmt: skip
    """Return the links between the nodes' copies, the link that each is a copy of, and the copies' final costs."""
    copies = np.zeros(len(final) + 1, _COPY)
    ways = np.full((len(copies), old_order), -np.inf)  # see `_follow_old`
    copies[0]["old"] = next_history(old, np.int64(ROOT), marks[0, 0])
    copies[0]["new"] = next_history(new, np.int64(ROOT), marks[0, 1])
    ways[0, 0] = 0.0
    begins = np.zeros(len(final), np.int64)  # the range of each node's copies
    ends = np.ones(len(final), np.int64)
    end = 1
    expanded = np.empty(len(links) + 1, LINK)
    originals = np.empty(len(expanded), np.int64)
    link_count = 0
    for node in order[1:]:
        begin = end
        first_link = link_count
        for index in by_target[firsts[node] : firsts[node + 1]]:
            link = links[index]
            while end + MOST_HISTORIES >= len(copies):
                copies = np.concatenate((copies, copies))
                ways = np.concatenate((ways, ways))
            while link_count + MOST_HISTORIES >= len(expanded):
                expanded = np.concatenate((expanded, expanded))
                originals = np.concatenate((originals, originals))
            for source in range(begins[link["source"]], ends[link["source"]]):
                _move(copies, ways, source, end)
                graph = np.float64(link["graph"])
                if link["word"]:
                    old_word = numbers[link["word"], 0]
                    copies[end]["old"], gain = _follow_old(
                        old, copies[source]["old"], ways[source], old_word, ways[end]
                    )
                    graph += _LN_10 * (gain - shares[link["word"]])
                    new_word = numbers[link["word"], 1]
                    copies[end]["new"] = ROOT
                    if new_word != ABSENT:
                        graph -= _LN_10 * word_score(new, copies[source]["new"], new_word)
                        copies[end]["new"] = next_history(new, copies[source]["new"], new_word)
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
            new_places, end = _prune(copies, ways, begin, end, beam)
            stop = link_count
            link_count = first_link
            for index in range(first_link, stop):
                target = new_places[expanded[index]["target"] - begin]
                if target != ABSENT:
                    expanded[link_count] = expanded[index]
                    expanded[link_count]["target"] = target
                    originals[link_count] = originals[index]
                    link_count += 1
        begins[node] = begin
        ends[node] = end
    new_final = np.empty(end)
    unused = np.empty(old_order)
    for node in order:
        for copy in range(begins[node], ends[node]):
            new_final[copy] = final[node]
            if complete and final[node] < np.inf:
                _, gain = _follow_old(old, copies[copy]["old"], ways[copy], marks[1, 0], unused)
                new_final[copy] += _LN_10 * (gain - word_score(new, copies[copy]["new"], marks[1, 1]))
    return expanded[:link_count], originals[:link_count], new_final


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
def _prune(copies: NDArray, ways: NDArray, begin: int, end: int, beam: float) -> tuple[NDArray, int]:
    """Drop a node's worst copies. Return the new place of each copy, or `ABSENT`, and the new end."""
    costs = np.empty(end - begin)
    best = np.inf
    for place in range(begin, end):
        costs[place - begin] = copies[place]["cost"]
        best = min(best, copies[place]["cost"])
    new_places = np.full(end - begin, ABSENT)
    end = begin
    for place, cost in enumerate(costs):
        better = 0
        if len(costs) > MOST_HISTORIES:
            for other, other_cost in enumerate(costs):
                better += other_cost < cost or (other_cost == cost and other < place)
        if cost <= best + beam and better < MOST_HISTORIES:
            _move(copies, ways, begin + place, end)
            new_places[place] = end
            end += 1
    return new_places, end
