"""The denominator, and each transcript's part of it: the numerator."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from asr.graphs.phone_lm import Counts
from asr.graphs.pronouncer import NO_PHONE, SILENCE, Phones, Pronouncer
from asr.graphs.tree import UNSEEN
from asr.ops.lfmmi import Graph, GraphBatch

_HALF = math.log(0.5)  # a phone goes on or ends with equal, untrained chances
_CACHED_GRAPHS = 10_000

_Arc = tuple[int, int, int, float]


def _graph(arcs: Sequence[_Arc], final: Sequence[float]) -> Graph:
    source, target, pdf, weight = np.array(arcs, np.float64).reshape(-1, 4).T
    return Graph(source, target, pdf, weight, np.where(np.arange(len(final)) == 0, 0, -np.inf), np.array(final))


def denominator(phone_lm: Counts, tree: NDArray) -> tuple[Graph, NDArray]:
    """The graph, and the phone that each arc begins (NO_PHONE on self-loops). Paths may end in any state."""
    longest = max(map(len, phone_lm))

    def known_end(phones: Phones) -> Phones:
        return phones[-longest:] if phones[-longest:] in phone_lm else phones[-min(longest, 2) :]

    states = [(known_end((NO_PHONE,) * 3), UNSEEN)]  # a history, and the pdf that its last phone began with
    numbers, arcs, begun = {states[0]: 0}, list[_Arc](), []
    for number, (history, entered) in enumerate(states):  # the list grows meanwhile
        following = phone_lm.get(history, {})
        total = sum(following.values())
        if number:
            arcs.append((number, number, entered + 1, _HALF))
            begun.append(NO_PHONE)
        for phone, count in sorted(following.items()):
            pdf = int(tree[history[-1], phone])
            state = known_end((*history, phone)), pdf
            if state not in numbers:
                numbers[state] = len(states)
                states.append(state)
            arcs.append((number, numbers[state], pdf, math.log(count / total) + _HALF * bool(number)))
            begun.append(phone)
    return _graph(arcs, [0.0] * len(states)), np.array(begun, np.int32)


def _spellings(words: Sequence[Sequence[Phones]]) -> tuple[list[list[tuple[int, int]]], set[int]]:
    """An acceptor of the transcript's phone sequences: each node's (phone, next node), and the final nodes."""
    nodes: list[list[tuple[int, int]]] = [[] for _ in range(2 * len(words) + 2)]  # before and after each silence
    for index in range(len(words) + 1):
        nodes[2 * index].append((SILENCE, 2 * index + 1))
    for index, variants in enumerate(words):
        for phones in variants:
            node = 2 * index + 2
            for phone in phones[:0:-1]:
                nodes.append([(phone, node)])
                node = len(nodes) - 1
            nodes[2 * index].append((phones[0], node))
            nodes[2 * index + 1].append((phones[0], node))
    return nodes, {2 * len(words), 2 * len(words) + 1}


class Numerators:
    """Maps a batch's transcripts to their graphs.

    Each is the denominator's paths that spell the transcript, every one once and with its weight, so the numerator
    never exceeds the denominator.
    """

    def __init__(self, pronouncer: Pronouncer, graph: Graph, begun: NDArray) -> None:
        self._pronouncer = pronouncer
        self._arcs: list[dict[int, tuple[int, int, float]]] = [{} for _ in range(graph.states)]
        columns = (column.tolist() for column in (graph.source, begun, graph.target, graph.pdf, graph.weight))
        for source, phone, target, pdf, weight in zip(*columns, strict=True):
            self._arcs[source][phone] = target, pdf, weight
        self._cache: dict[str, Graph] = {}

    def __call__(self, texts: list[str]) -> GraphBatch:
        graphs = [self._cache.get(text) or self.graph(text) for text in texts]
        if len(self._cache) < _CACHED_GRAPHS:
            self._cache.update(zip(texts, graphs, strict=True))
        return GraphBatch.of(graphs)

    def graph(self, text: str) -> Graph:
        nodes, ends = _spellings(self._pronouncer.alternatives(self._pronouncer.split(text)))
        # A state holds a set of nodes, since two variants can spell the same phones.
        states = [(frozenset([0]), 0)]
        numbers, arcs = {states[0]: 0}, list[_Arc]()
        for number, (members, origin) in enumerate(states):
            allowed, reached = self._arcs[origin], defaultdict(set)
            if NO_PHONE in allowed:
                arcs.append((number, number, *allowed[NO_PHONE][1:]))
            for member in members:
                for phone, node in nodes[member]:
                    reached[phone].add(node)
            for phone in sorted(reached.keys() & allowed.keys()):
                target, pdf, weight = allowed[phone]
                if (state := (frozenset(reached[phone]), target)) not in numbers:
                    numbers[state] = len(states)
                    states.append(state)
                arcs.append((number, numbers[state], pdf, weight))
        return _graph(arcs, [0.0 if members & ends else -math.inf for members, _ in states])
