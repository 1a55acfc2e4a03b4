"""Beam search through a decoding graph, compiled by numba. It keeps a lattice, so other weights need no new search.

As in Kaldi, a token is a state of the graph that is active in one frame, with the cost of the best path to it, and a
link is an arc between two tokens.
"""

from contextlib import suppress
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from asr.graphs.hclg import DecodingGraph

_TOKEN = np.dtype([("state", "u4"), ("scratch", "u4"), ("cost", "f8")], align=True)
LINK = np.dtype(
    [("source", "i4"), ("target", "i4"), ("input", "i4"), ("word", "i4"), ("graph", "f4"), ("acoustic", "f4")]
)
_FULL = -1  # what the compiled search returns if its arrays are too small
_FETCHED_AT_ONCE = 512
_BEAM_DELTA = 0.5  # as in Kaldi: where `max_active` narrows the beam, the next frame's beam is this much wider


class Lattice(NamedTuple):
    """The paths that are within the lattice beam of the best one. Node 0 is the start.

    `bounds` cuts `links` into parts, which alternate between a frame's epsilon links and its emitting links.
    """

    links: NDArray
    bounds: NDArray
    final: NDArray  # each node's cost of ending there
    complete: bool  # false if no path in the beam ended a sentence, so that any node of the last frame may

    @classmethod
    def without_frames(cls, links: NDArray, final: NDArray, complete: bool) -> "Lattice":
        """Return a lattice whose links have no times. Each link must come after all those that enter its source."""
        return cls(links, np.array([0, 0, len(links)]), final, complete)

    def best_path(self, acoustic_scale: float = 1.0, word_penalty: float = 0.0) -> NDArray:
        """Return the links of the cheapest path under these weights, in order."""
        return self.links[_best_path(self.links, self.bounds, self.final, acoustic_scale, word_penalty)]

    def best_words(self, acoustic_scale: float = 1.0, word_penalty: float = 0.0) -> list[int]:
        """Return the word ids of the cheapest path under these weights."""
        words = self.best_path(acoustic_scale, word_penalty)["word"]
        return list(words[words > 0].tolist())

    def link_frames(self) -> NDArray:
        """Return the frame that each link emits or, for an epsilon link, precedes."""
        return np.repeat(np.arange(len(self.bounds) - 1) // 2, np.diff(self.bounds))

    def posteriors(self, acoustic_scale: float, word_penalty: float, temperature: float) -> NDArray:
        """Return each link's posterior probability, with all costs divided by `temperature`."""
        links = self.links
        costs = links["graph"] + acoustic_scale * links["acoustic"].astype(float)
        costs += np.where(links["word"] > 0, word_penalty, 0.0)
        ranks = topological_order(links, len(self.final)).argsort()
        by_target = ranks[links["target"]].argsort(kind="stable")
        return _posteriors(links, by_target, -costs / temperature, -self.final / temperature)


def incoming_links(links: NDArray, nodes: int) -> tuple[NDArray, NDArray]:
    """Return the links' indices sorted by target, and the place among them of each node's first, with their end."""
    by_target = links["target"].argsort(kind="stable")
    return by_target, np.searchsorted(links["target"][by_target], np.arange(nodes + 1))


@numba.njit(cache=True, nogil=True)
def topological_order(links: NDArray, nodes: int) -> NDArray:
    """Return the nodes, each after the sources of all the links that enter it. Node 0 comes first."""
    waiting = np.zeros(nodes, np.int64)
    first_out = np.full(nodes, -1)
    next_out = np.empty(len(links), np.int64)
    for index in range(len(links) - 1, -1, -1):
        waiting[links[index]["target"]] += 1
        next_out[index] = first_out[links[index]["source"]]
        first_out[links[index]["source"]] = index
    order = np.zeros(nodes, np.int64)
    done = 0
    ready = 0
    for node in range(nodes):  # rounding at the edge of the beam may leave a node that nothing enters
        if not waiting[node]:
            order[ready] = node
            ready += 1
    while done < ready:
        index = first_out[order[done]]
        done += 1
        while index >= 0:
            waiting[links[index]["target"]] -= 1
            if not waiting[links[index]["target"]]:
                order[ready] = links[index]["target"]
                ready += 1
            index = next_out[index]
    return order[:ready]


class _Workspace(NamedTuple):
    """The arrays of one search. `newest` holds the index of each state's last token, plus 1."""

    newest: NDArray
    tokens: NDArray
    links: NDArray


class GraphSearch:
    """Searches one graph, on any number of threads at once. The search releases the GIL while it runs.

    It spends its time waiting for memory. So it uses its arrays again, since fresh pages cost as much as filling them,
    and it copies the mapped graph, since NumPy's own arrays lie in large pages.
    """

    def __init__(self, graph: DecodingGraph) -> None:
        self._start = graph.start
        self._states = graph.states.copy()
        self._arcs = graph.arcs.copy()
        self._idle: list[_Workspace] = []

    def __call__(self, outputs: NDArray, beam: float, max_active: int, lattice_beam: float) -> Lattice:
        """Decode one utterance's log-likelihoods `outputs` (T, classes)."""
        # Pages that stay untouched cost nothing.
        capacity = 2**12 + 4 * len(outputs) * min(max_active, len(self._arcs))
        bounds = np.zeros(2 * len(outputs) + 2, np.int64)
        while True:
            space = self._workspace(capacity)
            space.newest.fill(0)
            graph = self._states, self._arcs, self._start
            begin, end = _search(outputs, *graph, beam, max_active, lattice_beam, *space, bounds)
            if begin != _FULL:
                break
            capacity = 4 * len(space.tokens)
        lattice = _pruned(self._states, space.tokens[:end], begin, space.links[: bounds[-1]], bounds, lattice_beam)
        self._idle.append(space)
        return lattice

    def _workspace(self, capacity: int) -> _Workspace:
        with suppress(IndexError):
            space = self._idle.pop()
            if len(space.tokens) >= capacity:
                return space
        size = 1 << capacity.bit_length()
        return _Workspace(np.empty(len(self._states), np.int32), np.empty(size, _TOKEN), np.empty(size, LINK))


def search_graph(graph: DecodingGraph, outputs: NDArray, beam: float, max_active: int, lattice_beam: float) -> Lattice:
    """Decode a single utterance. For many, keep a `GraphSearch`."""
    return GraphSearch(graph)(outputs, beam, max_active, lattice_beam)


def _pruned(states: NDArray, tokens: NDArray, begin: int, links: NDArray, bounds: NDArray, beam: float) -> Lattice:
    """Return the lattice of a finished search, whose last frame has the tokens from `begin`."""
    final = states["final"][tokens["state"][begin:]].astype(float)
    complete = bool(np.isfinite(final).any())
    if not complete:
        final[:] = 0
    kept = _within_beam(tokens, links, bounds, final, beam)
    links = links[kept]
    nodes = np.unique(np.concatenate([[0], links["target"], links["source"]]))
    links["source"] = np.searchsorted(nodes, links["source"])
    links["target"] = np.searchsorted(nodes, links["target"])
    final_by_node = np.full(len(nodes), np.inf)
    final_by_node[nodes >= begin] = final[nodes[nodes >= begin] - begin]
    return Lattice(links, np.searchsorted(kept, bounds), final_by_node, complete)


@numba.njit(cache=True, nogil=True, inline="always")
def _set_link(link: NDArray, source: int, target: int, arc: NDArray, acoustic: float) -> None:
    link["source"] = source
    link["target"] = target
    link["word"] = arc["word"]
    link["input"] = arc["input"]
    link["graph"] = arc["cost"]
    link["acoustic"] = acoustic


@numba.njit(cache=True, nogil=True)
def _fetch(states: NDArray, arcs: NDArray, newest: NDArray, tokens: NDArray, begin: int, end: int) -> None:
    """Read what the tokens from `begin` to `end` will need into the processor's cache.

    These loops have no branch, so the processor waits for many reads at once, and not for one after the other.
    """
    last_arc = len(arcs) - 1
    for token in range(begin, end):
        tokens[token]["scratch"] = min(np.int64(states[tokens[token]["state"]]["first"]), last_arc)
    for token in range(begin, end):
        tokens[token]["scratch"] = arcs[tokens[token]["scratch"]]["target"]
    for token in range(begin, end):
        tokens[token]["scratch"] = newest[tokens[token]["scratch"]]


@numba.njit(cache=True, nogil=True)
def _follow_epsilons(
    states: NDArray, arcs: NDArray, cutoff: float, lattice_beam: float,
    newest: NDArray, tokens: NDArray, begin: int, end: int, links: NDArray, link_count: int,
) -> tuple[int, int]:  # fmt: skip
    """Add the tokens and links that epsilon arcs reach from the tokens between `begin` and `end`.

    Return the new numbers of tokens and of links. `newest` holds the index of each state's last token, plus 1.
    """
    revisit = [0][:0]  # an empty list whose type numba can tell
    token = begin
    fetched = begin
    while token < end or revisit:
        if token == fetched:
            fetched = min(end, token + _FETCHED_AT_ONCE)
            _fetch(states, arcs, newest, tokens, token, fetched)
        if revisit:
            source = revisit.pop()
        else:
            source = token
            token += 1
        state = states[tokens[source]["state"]]
        for index in range(state["first"], state["first"] + state["epsilons"]):
            cost = tokens[source]["cost"] + arcs[index]["cost"]
            target = arcs[index]["target"]
            if cost > cutoff:
                continue
            if newest[target] <= begin:
                if end == len(tokens):
                    return _FULL, 0
                tokens[end]["state"] = target
                tokens[end]["cost"] = cost
                end += 1
                newest[target] = end
            elif cost < tokens[newest[target] - 1]["cost"]:
                tokens[newest[target] - 1]["cost"] = cost
                if newest[target] <= token:
                    revisit.append(newest[target] - 1)
    for source in range(begin, end):
        state = states[tokens[source]["state"]]
        for index in range(state["first"], state["first"] + state["epsilons"]):
            cost = tokens[source]["cost"] + arcs[index]["cost"]
            reached = newest[arcs[index]["target"]] - 1
            if cost <= cutoff and cost <= tokens[reached]["cost"] + lattice_beam:
                if link_count == len(links):
                    return _FULL, 0
                _set_link(links[link_count], source, reached, arcs[index], 0.0)
                link_count += 1
    return end, link_count


@numba.njit(cache=True, nogil=True)
def _search(
    outputs: NDArray, states: NDArray, arcs: NDArray, start: int, beam: float, max_active: int, lattice_beam: float,
    newest: NDArray, tokens: NDArray, links: NDArray, bounds: NDArray,
) -> tuple[int, int]:  # fmt: skip
    """Run the search, filling `tokens`, `links` and `bounds`. Return the range of the last frame's tokens."""
    tokens[0]["state"] = start
    tokens[0]["cost"] = 0.0
    newest[start] = 1
    begin, end = 0, 1  # the range of the current frame's tokens
    link_count = 0
    next_cutoff = np.inf  # the highest cost at which a token of the next frame is kept
    for t in range(len(outputs) + 1):
        end, link_count = _follow_epsilons(
            states, arcs, next_cutoff, lattice_beam, newest, tokens, begin, end, links, link_count
        )
        bounds[2 * t + 1] = link_count
        if end == _FULL or t == len(outputs):
            break
        # Tokens that only lead on by epsilons use up none of `max_active`.
        active = np.empty(end - begin, np.int64)
        costs = np.empty(end - begin)
        size = 0
        for token in range(begin, end):
            state = states[tokens[token]["state"]]
            if state["arcs"] > state["epsilons"]:
                active[size] = token
                costs[size] = tokens[token]["cost"]
                size += 1
        if not size:  # every path has ended, or the outputs are not numbers
            bounds[2 * t + 2 :] = link_count
            return end, end
        best = costs[:size].argmin()
        width = beam
        if size > max_active:
            width = min(beam, np.partition(costs[:size], max_active)[max_active] - costs[best])
        cutoff = costs[best] + width
        next_width = min(beam, width + _BEAM_DELTA)
        next_cutoff = np.inf
        begin = end
        active[0], active[best] = active[best], active[0]  # the best goes first, to tighten the cutoff early
        for source in active[:size]:
            if tokens[source]["cost"] > cutoff:
                continue
            state = states[tokens[source]["state"]]
            if max(end, link_count) + state["arcs"] > len(tokens):
                return _FULL, 0
            for index in range(state["first"] + state["epsilons"], state["first"] + state["arcs"]):
                arc = arcs[index]
                acoustic = -outputs[t, arc["input"] - 1]
                cost = tokens[source]["cost"] + arc["cost"] + acoustic
                if not cost <= next_cutoff:
                    continue
                next_cutoff = min(next_cutoff, cost + next_width)
                target = newest[arc["target"]] - 1
                if target < begin:
                    target = end
                    tokens[target]["state"] = arc["target"]
                    tokens[target]["cost"] = cost
                    end += 1
                    newest[arc["target"]] = end
                if cost <= tokens[target]["cost"] + lattice_beam:
                    tokens[target]["cost"] = min(cost, tokens[target]["cost"])
                    _set_link(links[link_count], source, target, arc, acoustic)
                    link_count += 1
        bounds[2 * t + 2] = link_count
    return (_FULL, 0) if end == _FULL else (begin, end)


@numba.njit(cache=True, nogil=True)
def _within_beam(tokens: NDArray, links: NDArray, bounds: NDArray, final: NDArray, beam: float) -> NDArray:
    """Return the indices of the links on paths that cost at most `beam` more than the best path.

    `final` has the cost of ending at each of the last tokens.
    """
    to_end = np.full(len(tokens), np.inf)
    best = np.inf
    for place, cost in enumerate(final):
        token = len(tokens) - len(final) + place
        to_end[token] = cost
        best = min(best, tokens[token]["cost"] + cost)
    limit = min(best + beam + 1e-6, 1e300)
    kept = [0][:0]
    for part in range(len(bounds) - 2, -1, -1):
        holds_epsilons = part % 2 == 0
        kept_before = len(kept)
        changed = True
        while changed:  # epsilon links can chain in any order
            changed = False
            while len(kept) > kept_before:
                kept.pop()
            for index in range(bounds[part + 1] - 1, bounds[part] - 1, -1):
                link = links[index]
                cost = to_end[link["target"]] + link["graph"] + link["acoustic"]
                if cost < np.inf and tokens[link["source"]]["cost"] + cost <= limit:
                    kept.append(index)
                    if cost < to_end[link["source"]]:
                        to_end[link["source"]] = cost
                        changed = holds_epsilons
    return np.array(kept[::-1], np.int64)


@numba.njit(cache=True, nogil=True)
def _best_path(links: NDArray, bounds: NDArray, final: NDArray, acoustic_scale: float, word_penalty: float) -> NDArray:
    costs = np.full(len(final), np.inf)
    came_by = np.zeros(len(final), np.int64)
    costs[0] = 0
    for part in range(len(bounds) - 1):
        holds_epsilons = part % 2 == 0
        changed = True
        while changed:
            changed = False
            for index in range(bounds[part], bounds[part + 1]):
                link = links[index]
                cost = costs[link["source"]] + link["graph"] + acoustic_scale * link["acoustic"]
                cost += word_penalty if link["word"] else 0.0
                if cost < costs[link["target"]]:
                    costs[link["target"]] = cost
                    came_by[link["target"]] = index
                    changed = holds_epsilons
    node = (costs + final).argmin()
    path = [0][:0]
    while node:
        path.append(came_by[node])
        node = links[came_by[node]]["source"]
    return np.array(path[::-1], np.int64)


@numba.njit(cache=True, nogil=True)
def _posteriors(links: NDArray, order: NDArray, scores: NDArray, final: NDArray) -> NDArray:
    """Run the forward-backward algorithm over the links in this order, and return each one's posterior probability."""
    forward = np.full(len(final), -np.inf)
    backward = final.copy()
    forward[0] = 0.0
    for index in order:
        link = links[index]
        forward[link["target"]] = np.logaddexp(forward[link["target"]], forward[link["source"]] + scores[index])
    posteriors = np.empty(len(links))
    for index in order[::-1]:
        link = links[index]
        backward[link["source"]] = np.logaddexp(backward[link["source"]], scores[index] + backward[link["target"]])
    for index, link in enumerate(links):
        posteriors[index] = np.exp(forward[link["source"]] + scores[index] + backward[link["target"]] - backward[0])
    return posteriors
