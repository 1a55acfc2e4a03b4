"""Builds LF-MMI's denominator graph, and each transcript's part of it, which is the numerator."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from asr.graphs.jumps import Jumps
from asr.graphs.phone_lm import Counts
from asr.graphs.pronouncer import NO_PHONE, SILENCE, Phones, Pronouncer
from asr.graphs.tree import UNSEEN
from asr.ops.lfmmi import Graph, GraphBatch

_LOG_HALF = math.log(0.5)  # at each frame, a phone continues or ends with equal probability; this is not trained
_CACHED_GRAPHS = 10_000

_Arc = tuple[int, int, int, float]  # source, target, pdf, log-probability


def _graph(arcs: Sequence[_Arc], final: Sequence[float]) -> Graph:
    source, target, pdf, weight = np.array(arcs, np.float64).reshape(-1, 4).T
    return Graph(source, target, pdf, weight, np.where(np.arange(len(final)) == 0, 0, -np.inf), np.array(final))


def denominator(phone_lm: Counts, tree: NDArray) -> tuple[Graph, NDArray]:
    """Build the denominator graph, in which a path may end in any state.

    The array gives the phone that each arc begins, and NO_PHONE for a self-loop.
    """
    longest = max(map(len, phone_lm))

    def known_history(phones: Phones) -> Phones:
        return phones[-longest:] if phones[-longest:] in phone_lm else phones[-min(longest, 2) :]

    states = [(known_history((NO_PHONE,) * 3), UNSEEN)]  # a history, and the pdf that its last phone began with
    numbers = {states[0]: 0}
    arcs: list[_Arc] = []
    begun = []
    for number, (history, first_pdf) in enumerate(states):  # the loop appends the states that it reaches
        following = phone_lm.get(history, {})
        total = sum(following.values())
        log_leave = 0.0
        if number:  # the start state is within no phone, so it has no self-loop
            log_leave = _LOG_HALF
            arcs.append((number, number, first_pdf + 1, _LOG_HALF))
            begun.append(NO_PHONE)
        for phone, count in sorted(following.items()):
            pdf = int(tree[history[-1], phone])
            state = known_history((*history, phone)), pdf
            if state not in numbers:
                numbers[state] = len(states)
                states.append(state)
            arcs.append((number, numbers[state], pdf, math.log(count / total) + log_leave))
            begun.append(phone)
    return _graph(arcs, [0.0] * len(states)), np.array(begun, np.int32)


def _phone_acceptor(words: Sequence[Sequence[Phones]]) -> tuple[list[list[tuple[int, int]]], set[int]]:
    """Build an acceptor of a transcript's phone sequences, with an optional silence around every word.

    Return the arcs of each node, as (phone, next node), and the set of final nodes.
    """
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
    """Maps the transcripts of a batch to their numerator graphs.

    A numerator holds the denominator's paths that spell the transcript, each once and with the same weight. So the
    numerator's sum never exceeds the denominator's.

    Args:
        pronouncer: The pronunciations.
        graph: The denominator.
        begun: For each of its arcs, the phone that the arc begins.
        jumps: The ways to go on with a phone for which a state has no arc. Without them, such a path ends.
    """

    def __init__(self, pronouncer: Pronouncer, graph: Graph, begun: NDArray, jumps: Jumps | None = None) -> None:
        self._jumps = jumps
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
        """Build the numerator of one transcript."""
        nodes, ends = _phone_acceptor(self._pronouncer.alternatives(self._pronouncer.split(text)))
        # A state pairs a set of nodes with a state of the denominator. It is a set because two pronunciations can give
        # the same phones, and that path must count only once.
        states = [(frozenset([0]), 0)]
        numbers = {states[0]: 0}
        arcs: list[_Arc] = []
        for number, (members, denominator_state) in enumerate(states):
            allowed = self._arcs[denominator_state]
            reached = defaultdict(set)
            if NO_PHONE in allowed:
                arcs.append((number, number, *allowed[NO_PHONE][1:]))
            for member in members:
                for phone, node in nodes[member]:
                    reached[phone].add(node)
            for phone in sorted(reached):
                arc = allowed.get(phone)
                if arc is None and self._jumps:
                    arc = self._jumps.arc(denominator_state, phone)
                if arc is None:
                    continue
                target, pdf, weight = arc
                state = frozenset(reached[phone]), target
                if state not in numbers:
                    numbers[state] = len(states)
                    states.append(state)
                arcs.append((number, numbers[state], pdf, weight))
        return _graph(arcs, [0.0 if members & ends else -math.inf for members, _ in states])
