"""Finds the leaky denominator's paths for phone sequences that its phone n-gram has not seen."""

import math

import numpy as np
from numpy.typing import NDArray

from asr.graphs.pronouncer import NO_PHONE
from asr.ops.lfmmi import Graph

Arc = tuple[int, int, float]  # target, pdf, log-probability


class Jumps:
    """The leaky HMM lets a path jump to any state, and so to one that has an arc for the phone that comes next.

    A jump and that arc together act as one arc of a numerator. The path is one of the denominator's, with the same
    weight, so the numerator's sum still never exceeds the denominator's.

    Args:
        graph: The denominator.
        begun: For each of its arcs, the phone that the arc begins.
        tree: The context tree.
        leak: The leaky-HMM coefficient, above 0.
    """

    def __init__(self, graph: Graph, begun: NDArray, tree: NDArray, leak: float) -> None:
        self._tree = tree
        starts = np.flatnonzero((begun != NO_PHONE) & (graph.occupancy()[graph.source] > 0))
        self._last_phone = np.full(graph.states, NO_PHONE)
        self._last_phone[graph.target[begun != NO_PHONE]] = begun[begun != NO_PHONE]
        weights = math.log(leak) + np.log(graph.occupancy()[graph.source[starts]]) + graph.weight[starts]
        self._by_phones: dict[tuple[int, int], Arc] = {}
        self._by_pdf: dict[int, Arc] = {}
        for place in np.argsort(weights, kind="stable"):  # so the likeliest arc is the one that stays
            index = starts[place]
            pdf = int(graph.pdf[index])
            arc = int(graph.target[index]), pdf, float(weights[place])
            self._by_phones[int(self._last_phone[graph.source[index]]), int(begun[index])] = arc
            self._by_pdf[pdf] = arc

    def arc(self, state: int, phone: int) -> Arc | None:
        """Return a way to begin `phone` from `state`, with the pdf that the tree gives it there.

        There is none for a phone that the training text lacks.
        """
        before = int(self._last_phone[state])
        return self._by_phones.get((before, phone)) or self._by_pdf.get(int(self._tree[before, phone]))
