"""Weighted acceptors over pdfs, one at a time and padded into batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.transfer import to_device

_OCCUPANCY_STEPS = 100


@dataclass(frozen=True, eq=False)
class Graph:
    """A weighted acceptor in which every arc takes one frame and emits a pdf.

    All weights are natural logarithms, so -inf means that no path may use that arc, start or end.

    Attributes:
        source: The state that each arc leaves.
        target: The state that each arc enters.
        pdf: The pdf that each arc emits.
        weight: The weight of each arc.
        initial: The weight of starting in each state.
        final: The weight of ending in each state.
    """

    source: NDArray
    target: NDArray
    pdf: NDArray
    weight: NDArray
    initial: NDArray
    final: NDArray
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # the kernels' own tables

    def __post_init__(self) -> None:
        for name in "source", "target", "pdf", "weight", "initial", "final":
            dtype = np.int32 if name in ("source", "target", "pdf") else np.float32
            object.__setattr__(self, name, np.ascontiguousarray(getattr(self, name), dtype))
        if len({self.source.shape, self.target.shape, self.pdf.shape, self.weight.shape}) > 1:
            raise ValueError("source, target, pdf and weight must have one value for each arc")
        if self.initial.shape != self.final.shape or not self.states:
            raise ValueError("initial and final must have one weight for each state, and there must be a state")
        ends = np.concatenate([self.source, self.target])
        if len(ends) and (min(ends.min(), self.pdf.min()) < 0 or ends.max() >= self.states):
            raise ValueError(f"arcs must join states between 0 and {self.states - 1}, and no pdf may be negative")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_derived": {}}  # loader workers must not be sent tables on a GPU

    @property
    def states(self) -> int:
        """The number of states."""
        return len(self.initial)

    @property
    def pdfs(self) -> int:
        """The number of outputs that a network needs for this graph: its highest pdf plus 1."""
        return int(self.pdf.max(initial=-1)) + 1

    def arrays(self) -> dict[str, NDArray]:
        """Return the fields by name, so that `Graph(**graph.arrays())` is the same graph."""
        return {name: value for name, value in vars(self).items() if name != "_derived"}

    def occupancy(self) -> NDArray:
        """Return each state's mean probability over the first 100 frames. The leaky HMM restarts paths with these."""
        if "occupancy" not in self._derived:
            in_state = np.exp(self.initial, dtype=np.float64)
            total = np.zeros(self.states)
            probability = np.exp(self.weight, dtype=np.float64)
            for _ in range(_OCCUPANCY_STEPS):
                if in_state.any():
                    in_state = in_state / in_state.sum()
                    total += in_state
                    in_state = np.bincount(self.target, in_state[self.source] * probability, self.states)
            self._derived["occupancy"] = total / max(total.sum(), 1)
        return self._derived["occupancy"]

    def with_leak(self, leak: float) -> "Graph":
        """Return the leaky HMM as an ordinary graph, for code such as k2 that cannot leak by itself.

        One more state, the hub, holds the sum of all the others. Its outgoing arcs are those of the states that it
        leaks into, weighted by the leak. The result has up to three times as many arcs.
        """
        if not leak:
            return self
        hub = self.states
        restart = leak * self.occupancy()
        probability = np.exp(self.weight, dtype=np.float64)
        # Each arc gets three copies: out of the hub, into the hub, and both. Equal arcs are then merged.
        hubs = np.full_like(self.source, hub)
        source = np.concatenate([self.source, hubs] * 2)
        target = np.concatenate([self.target, self.target, hubs, hubs])
        arcs, merged = np.unique(np.stack([source, target, np.tile(self.pdf, 4)], 1), axis=0, return_inverse=True)
        summed = np.bincount(merged.ravel(), np.concatenate([probability, probability * restart[self.source]] * 2))
        with np.errstate(divide="ignore"):
            initial = np.append(self.initial, np.logaddexp.reduce(self.initial))
            final = np.append(self.final, np.log(restart @ np.exp(self.final)))
        source, target, pdf = arcs[summed > 0].T
        return Graph(source, target, pdf, np.log(summed[summed > 0]), initial, final)

    def to_k2(self) -> Any:
        """Return the graph as a `k2.Fsa` whose labels are the pdfs."""
        from asr.ops import k2_backend

        return k2_backend.load("graphs").to_fsa(**self.arrays())


class _Tables(NamedTuple):
    """The arcs of a batch of graphs, listed by state. Padding has the weight -inf.

    Axis 0 is the direction: first the arcs into each state, and then those out of it.
    """

    neighbour: Tensor  # (2, B, degree, states)
    pdf: Tensor
    weight: Tensor
    ends: Tensor  # (2, B, states): the initial and the final weights


@dataclass(frozen=True)
class GraphBatch:
    """One small graph for each utterance, together with the padded tables that the kernels read."""

    graphs: Sequence[Graph]
    tables: _Tables
    pdfs: int

    @classmethod
    def of(cls, graphs: Sequence[Graph]) -> "GraphBatch":
        """Pad graphs into a batch on the CPU."""
        states = max((graph.states for graph in graphs), default=1)
        # An arc's rank is its place among the arcs into its target, or among those out of its source.
        ranks = [(rank_within(graph.target), rank_within(graph.source)) for graph in graphs]
        degree = 1 + max((int(rank.max(initial=0)) for both in ranks for rank in both), default=0)
        shape = (2, len(graphs), degree, states)
        neighbour = np.zeros(shape, np.int32)
        pdf = np.zeros(shape, np.int32)
        weight = np.full(shape, -np.inf, np.float32)
        ends = np.full((2, len(graphs), states), -np.inf, np.float32)
        for b, graph in enumerate(graphs):
            incoming = (graph.target, graph.source, graph.initial)
            outgoing = (graph.source, graph.target, graph.final)
            for direction, (own_state, other_state, end_weight) in enumerate([incoming, outgoing]):
                place = (direction, b, ranks[b][direction], own_state)
                neighbour[place] = other_state
                pdf[place] = graph.pdf
                weight[place] = graph.weight
                ends[direction, b, : graph.states] = end_weight
        tables = _Tables(*map(torch.from_numpy, (neighbour, pdf, weight, ends)))
        return cls(graphs, tables, int(pdf.max(initial=0)) + 1)

    def to(self, device: torch.device) -> "GraphBatch":
        """Return the same batch with its tables on `device`."""
        return GraphBatch(self.graphs, _Tables(*(to_device(table, device) for table in self.tables)), self.pdfs)


def rank_within(keys: NDArray) -> NDArray:
    """Return, for each item, the number of earlier items that have the same key."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return ranks
