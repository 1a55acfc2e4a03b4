"""Makes a lattice small enough to keep, by joining its links. The words and the costs of its paths stay."""

import numba
import numpy as np
from numpy.typing import NDArray

from asr.search.lattice import LINK, Lattice, incoming_links, topological_order

_MOST_STRETCHES = 2  # a node that more stretches reach is kept, since each further link would copy them all
_ROUNDING = 1e-4
# A path from a kept node, with at most one word on it.
_STRETCH = np.dtype([("origin", "i4"), ("word", "i4"), ("graph", "f8"), ("acoustic", "f8")], align=True)


def compact(lattice: Lattice) -> Lattice:
    """Return a lattice without frames that gives each sentence the same best cost, at any weights."""
    nodes = len(lattice.final)
    order = topological_order(lattice.links, nodes)
    starts_word = np.zeros(nodes, np.bool_)
    starts_word[lattice.links["source"][lattice.links["word"] > 0]] = True
    is_final = np.isfinite(lattice.final)
    most = _MOST_STRETCHES * len(lattice.links)
    stretches = np.empty(most + nodes + 1, _STRETCH)
    joined = np.empty(most, LINK)
    incoming = incoming_links(lattice.links, nodes)
    link_count, kept = _join(lattice.links, *incoming, order, starts_word, is_final, stretches, joined)
    return Lattice.without_frames(joined[:link_count].copy(), lattice.final[kept], lattice.complete)


@numba.njit(cache=True, nogil=True)
def _join(
    links: NDArray, by_target: NDArray, firsts: NDArray, order: NDArray,
    starts_word: NDArray, is_final: NDArray, stretches: NDArray, joined: NDArray,
) -> tuple[int, NDArray]:  # fmt: skip
    """Fill `joined` with links, in the order of their targets. Return their number, and the nodes that are kept."""
    link_count = 0
    kept = np.empty(len(order), np.int64)
    kept_count = 0
    begins = np.empty(len(is_final), np.int64)  # the range of the stretches that reach each node
    ends = np.empty(len(is_final), np.int64)
    end = 0
    for node in order:
        begin = end
        for index in by_target[firsts[node] : firsts[node + 1]]:
            link = links[index]
            for before in range(begins[link["source"]], ends[link["source"]]):
                stretches[end]["origin"] = stretches[before]["origin"]
                stretches[end]["word"] = stretches[before]["word"] + link["word"]  # at most one of them is not 0
                stretches[end]["graph"] = stretches[before]["graph"] + link["graph"]
                stretches[end]["acoustic"] = stretches[before]["acoustic"] + link["acoustic"]
                end = _admit_last(stretches, begin, end)
        has_word = False
        for place in range(begin, end):
            has_word |= stretches[place]["word"] > 0
        if node == 0 or is_final[node] or end - begin > _MOST_STRETCHES or (has_word and starts_word[node]):
            for place in range(begin, end):
                joined[link_count]["source"] = stretches[place]["origin"]
                joined[link_count]["target"] = kept_count
                joined[link_count]["input"] = 0
                joined[link_count]["word"] = stretches[place]["word"]
                joined[link_count]["graph"] = stretches[place]["graph"]
                joined[link_count]["acoustic"] = stretches[place]["acoustic"]
                link_count += 1
            stretches[begin]["origin"] = kept_count
            stretches[begin]["word"] = 0
            stretches[begin]["graph"] = 0.0
            stretches[begin]["acoustic"] = 0.0
            end = begin + 1
            kept[kept_count] = node
            kept_count += 1
        begins[node] = begin
        ends[node] = end
    return link_count, kept[:kept_count]


@numba.njit(cache=True, nogil=True, inline="always")
def _beats(one: NDArray, other: NDArray) -> bool:
    """Return whether a stretch makes another needless, whatever the weights."""
    is_alike = one["origin"] == other["origin"] and one["word"] == other["word"]
    return bool(is_alike and one["graph"] <= other["graph"] + _ROUNDING and one["acoustic"] <= other["acoustic"])


@numba.njit(cache=True, nogil=True, inline="always")
def _admit_last(stretches: NDArray, begin: int, last: int) -> int:
    """Add the stretch at `last` to those from `begin`, and leave out any that is beaten. Return their new end."""
    for place in range(begin, last):
        if _beats(stretches[place], stretches[last]):
            return last
    end = begin
    for place in range(begin, last + 1):
        if place == last or not _beats(stretches[last], stretches[place]):
            stretches[end] = stretches[place]
            end += 1
    return end
