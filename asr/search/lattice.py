"""Beam search through a decoding graph, in numba. It keeps a lattice, so that other weights need no new search."""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from asr.graphs.hclg import DecodingGraph

_TOKEN = np.dtype([("state", "u4"), ("cost", "f8")], align=True)
_LINK = np.dtype(
    [("source", "i4"), ("target", "i4"), ("input", "i4"), ("word", "i4"), ("graph", "f4"), ("acoustic", "f4")]
)
_FULL = -1
_SLACK = 0.5  # Kaldi's beam_delta: how far past `max_active` the next frame's beam reaches


class Lattice(NamedTuple):
    """Node 0 is the start. `bounds` cuts the links into a frame's epsilon links, then its emitting ones, and so on."""

    links: NDArray
    bounds: NDArray
    final: NDArray  # each node's cost of ending there
    complete: bool  # false if no path in the beam ended a sentence, so that any node of the last frame may

    def best_path(self, acoustic_scale: float = 1.0, word_penalty: float = 0.0) -> NDArray:
        """Its links, in order."""
        return self.links[_best_path(self.links, self.bounds, self.final, acoustic_scale, word_penalty)]

    def best_words(self, acoustic_scale: float = 1.0, word_penalty: float = 0.0) -> list[int]:
        words = self.best_path(acoustic_scale, word_penalty)["word"]
        return list(words[words > 0].tolist())

    def link_frames(self) -> NDArray:
        """The frame that each link emits or, for an epsilon link, precedes."""
        return np.repeat(np.arange(len(self.bounds) - 1) // 2, np.diff(self.bounds))

    def posteriors(self, acoustic_scale: float, word_penalty: float, temperature: float) -> NDArray:
        """The share of all paths' probability that goes through each link. Costs are divided by `temperature`."""
        links = self.links
        costs = links["graph"] + acoustic_scale * links["acoustic"].astype(float) + word_penalty * (links["word"] > 0)
        return _posteriors(
            links["source"].copy(), links["target"].copy(), -costs / temperature, -self.final / temperature
        )


def search_graph(graph: DecodingGraph, outputs: NDArray, beam: float, max_active: int, lattice_beam: float) -> Lattice:
    """`outputs` (T, pdfs) are log-likelihoods. Other threads run meanwhile."""
    room = 2**12 + 4 * len(outputs) * min(max_active, len(graph.arcs))  # pages that stay untouched cost nothing
    while True:
        tokens, links, bounds = np.empty(room, _TOKEN), np.empty(room, _LINK), np.zeros(2 * len(outputs) + 2, np.int64)
        newest, pruning = np.zeros(len(graph.states), np.int32), (beam, max_active, lattice_beam)
        begin, end = _search(outputs, graph.states, graph.arcs, graph.start, *pruning, newest, tokens, links, bounds)
        if begin != _FULL:
            break
        room *= 4
    final = np.full(end, np.inf)
    final[begin:] = graph.states["final"][tokens["state"][begin:end]]
    if not (complete := bool(np.isfinite(final[begin:]).any())):
        final[begin:] = 0
    kept = _within_beam(tokens[:end], links[: bounds[-1]], bounds, final, lattice_beam)
    links = links[kept]
    nodes = np.unique(np.concatenate([[0], links["target"], links["source"]]))
    links["source"], links["target"] = np.searchsorted(nodes, links["source"]), np.searchsorted(nodes, links["target"])
    return Lattice(links, np.searchsorted(kept, bounds), final[nodes], complete)


@numba.njit(cache=True, nogil=True, inline="always")
def _link(link: NDArray, source: int, target: int, arc: NDArray, acoustic: float) -> None:
    link["source"], link["target"], link["word"] = source, target, arc["word"]
    link["input"], link["graph"], link["acoustic"] = arc["input"], arc["cost"], acoustic


@numba.njit(cache=True, nogil=True)
def _follow_epsilons(
    states: NDArray, arcs: NDArray, cutoff: float, lattice_beam: float,
    newest: NDArray, tokens: NDArray, begin: int, end: int, links: NDArray, count: int,
) -> tuple[int, int]:  # fmt: skip
    """Returns the new numbers of tokens and links. `newest` holds each state's last token, plus 1."""
    again, token = [0][:0], begin
    while token < end or again:
        source = again.pop() if again else token
        token += source == token
        state = states[tokens[source]["state"]]
        for index in range(state["first"], state["first"] + state["epsilons"]):
            cost, target = tokens[source]["cost"] + arcs[index]["cost"], arcs[index]["target"]
            if cost > cutoff:
                continue
            if newest[target] <= begin:
                if end == len(tokens):
                    return _FULL, 0
                tokens[end]["state"], tokens[end]["cost"] = target, cost
                newest[target] = end = end + 1
            elif cost < tokens[newest[target] - 1]["cost"]:
                tokens[newest[target] - 1]["cost"] = cost
                if newest[target] <= token:
                    again.append(newest[target] - 1)
    for source in range(begin, end):
        state = states[tokens[source]["state"]]
        for index in range(state["first"], state["first"] + state["epsilons"]):
            cost, reached = tokens[source]["cost"] + arcs[index]["cost"], newest[arcs[index]["target"]] - 1
            if cost <= cutoff and cost <= tokens[reached]["cost"] + lattice_beam:
                if count == len(links):
                    return _FULL, 0
                _link(links[count], source, reached, arcs[index], 0.0)
                count += 1
    return end, count


@numba.njit(cache=True, nogil=True)
def _search(
    outputs: NDArray, states: NDArray, arcs: NDArray, start: int, beam: float, max_active: int, lattice_beam: float,
    newest: NDArray, tokens: NDArray, links: NDArray, bounds: NDArray,
) -> tuple[int, int]:  # fmt: skip
    """Fills the last three arguments, and returns the range of the last frame's tokens."""
    tokens[0]["state"], tokens[0]["cost"], newest[start] = start, 0.0, 1
    begin, end, count, reach = 0, 1, 0, np.inf
    for t in range(len(outputs) + 1):
        end, count = _follow_epsilons(states, arcs, reach, lattice_beam, newest, tokens, begin, end, links, count)
        bounds[2 * t + 1] = count
        if end == _FULL or t == len(outputs):
            break
        # Tokens that only lead on by epsilons use up none of `max_active`.
        active, costs, size = np.empty(end - begin, np.int64), np.empty(end - begin), 0
        for token in range(begin, end):
            state = states[tokens[token]["state"]]
            if state["arcs"] > state["epsilons"]:
                active[size], costs[size], size = token, tokens[token]["cost"], size + 1
        if not size:  # every path has ended, or the outputs are not numbers
            bounds[2 * t + 2 :] = count
            return end, end
        best, width = costs[:size].argmin(), beam
        if size > max_active:
            width = min(beam, np.partition(costs[:size], max_active)[max_active] - costs[best])
        cutoff, width, reach, begin = costs[best] + width, min(beam, width + _SLACK), np.inf, end
        active[0], active[best] = active[best], active[0]  # the best first, which sets a tight reach at once
        for source in active[:size]:
            if tokens[source]["cost"] > cutoff:
                continue
            state = states[tokens[source]["state"]]
            if max(end, count) + state["arcs"] > len(tokens):
                return _FULL, 0
            for index in range(state["first"] + state["epsilons"], state["first"] + state["arcs"]):
                arc = arcs[index]
                acoustic = -outputs[t, arc["input"] - 1]
                cost = tokens[source]["cost"] + arc["cost"] + acoustic
                if not cost <= reach:
                    continue
                reach, target = min(reach, cost + width), newest[arc["target"]] - 1
                if target < begin:
                    tokens[end]["state"], tokens[end]["cost"], target = arc["target"], cost, end
                    newest[arc["target"]] = end = end + 1
                if cost <= tokens[target]["cost"] + lattice_beam:
                    tokens[target]["cost"] = min(cost, tokens[target]["cost"])
                    _link(links[count], source, target, arc, acoustic)
                    count += 1
        bounds[2 * t + 2] = count
    return (_FULL, 0) if end == _FULL else (begin, end)


@numba.njit(cache=True, nogil=True)
def _within_beam(tokens: NDArray, links: NDArray, bounds: NDArray, final: NDArray, beam: float) -> NDArray:
    """The links on paths that cost at most `beam` more than the best."""
    to_end = final.copy()
    for part in range(len(bounds) - 2, -1, -1):
        changed = True
        while changed:  # epsilon links can chain in any order
            changed = False
            for index in range(bounds[part + 1] - 1, bounds[part] - 1, -1):
                link = links[index]
                cost = to_end[link["target"]] + link["graph"] + link["acoustic"]
                if cost < to_end[link["source"]]:
                    to_end[link["source"]], changed = cost, part % 2 == 0
    kept, count, limit = np.empty(len(links), np.int64), 0, min(to_end[0] + beam + 1e-6, 1e300)
    for index, link in enumerate(links):
        if tokens[link["source"]]["cost"] + link["graph"] + link["acoustic"] + to_end[link["target"]] <= limit:
            kept[count], count = index, count + 1
    return kept[:count]


@numba.njit(cache=True, nogil=True)
def _best_path(links: NDArray, bounds: NDArray, final: NDArray, acoustic_scale: float, word_penalty: float) -> NDArray:
    costs, came_by = np.full(len(final), np.inf), np.zeros(len(final), np.int64)
    costs[0] = 0
    for part in range(len(bounds) - 1):
        changed = True
        while changed:
            changed = False
            for index in range(bounds[part], bounds[part + 1]):
                link = links[index]
                cost = costs[link["source"]] + link["graph"] + acoustic_scale * link["acoustic"]
                cost += word_penalty if link["word"] else 0.0
                if cost < costs[link["target"]]:
                    costs[link["target"]], came_by[link["target"]], changed = cost, index, part % 2 == 0
    node, path = (costs + final).argmin(), [0][:0]
    while node:
        path.append(came_by[node])
        node = links[came_by[node]]["source"]
    return np.array(path[::-1], np.int64)


@numba.njit(cache=True, nogil=True)
def _posteriors(sources: NDArray, targets: NDArray, scores: NDArray, final: NDArray) -> NDArray:
    # Epsilon links can chain in any order, so a node's links are taken once all that enter it have been.
    by_source, waiting = np.argsort(sources), np.bincount(targets, minlength=len(final))
    firsts = np.searchsorted(sources[by_source], np.arange(len(final) + 1))
    forward, backward = np.full(len(final), -np.inf), final.copy()
    forward[0] = 0.0
    ready, order = list(np.flatnonzero(waiting == 0)), [0][:0]
    while ready:
        node = ready.pop()
        for link in by_source[firsts[node] : firsts[node + 1]]:
            order.append(link)
            forward[targets[link]] = np.logaddexp(forward[targets[link]], forward[node] + scores[link])
            waiting[targets[link]] -= 1
            if not waiting[targets[link]]:
                ready.append(targets[link])
    for link in order[::-1]:
        backward[sources[link]] = np.logaddexp(backward[sources[link]], scores[link] + backward[targets[link]])
    return np.exp(forward[sources] + scores + backward[targets] - backward[0])
