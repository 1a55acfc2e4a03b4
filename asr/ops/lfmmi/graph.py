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
    """Every arc takes one frame and emits its pdf. Weights are natural logarithms; -inf forbids."""

    source: NDArray  # this and the next three have one value an arc
    target: NDArray
    pdf: NDArray
    weight: NDArray
    initial: NDArray  # this and `final` have one weight a state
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
        return len(self.initial)

    @property
    def pdfs(self) -> int:
        return int(self.pdf.max(initial=-1)) + 1

    def arrays(self) -> dict[str, NDArray]:
        """`Graph(**graph.arrays())` is the same graph."""
        return {name: value for name, value in vars(self).items() if name != "_derived"}

    def occupancy(self) -> NDArray:
        """Each state's share of the first 100 frames. The leaky HMM restarts paths with these probabilities."""
        if "occupancy" not in self._derived:
            shares, total = np.exp(self.initial, dtype=np.float64), np.zeros(self.states)
            probability = np.exp(self.weight, dtype=np.float64)
            for _ in range(_OCCUPANCY_STEPS):
                if shares.any():
                    shares = shares / shares.sum()
                    total += shares
                    shares = np.bincount(self.target, shares[self.source] * probability, self.states)
            self._derived["occupancy"] = total / max(total.sum(), 1)
        return self._derived["occupancy"]

    def with_leak(self, leak: float) -> "Graph":
        """The leaky HMM as an ordinary graph, for code that has none. It has up to three times the arcs.

        One more state holds the sum of all the others, and is left as the states that it leaks into would be.
        """
        if not leak:
            return self
        hub, restart, probability = self.states, leak * self.occupancy(), np.exp(self.weight, dtype=np.float64)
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
        """A `k2.Fsa` whose labels are the pdfs."""
        from asr.ops import k2_backend

        return k2_backend.load("graphs").to_fsa(**self.arrays())


class _Tables(NamedTuple):
    """Axis 0 is the direction: the arcs into each state, then those out of it. Padding has the weight -inf."""

    neighbour: Tensor  # (2, B, degree, states)
    pdf: Tensor
    weight: Tensor
    ends: Tensor  # (2, B, states): the initial and the final weights


@dataclass(frozen=True)
class GraphBatch:
    """One small graph for each utterance."""

    graphs: Sequence[Graph]
    tables: _Tables
    pdfs: int

    @classmethod
    def of(cls, graphs: Sequence[Graph]) -> "GraphBatch":
        states = max((graph.states for graph in graphs), default=1)
        sides = [(side, b, graph) for b, graph in enumerate(graphs) for side in (0, 1)]
        ranks = [rank_within((graph.target, graph.source)[side]) for side, _, graph in sides]
        shape = 2, len(graphs), 1 + max((int(rank.max(initial=0)) for rank in ranks), default=0), states
        neighbour, pdf = np.zeros((2, *shape), np.int32)
        weight, ends = np.full(shape, -np.inf, np.float32), np.full((2, len(graphs), states), -np.inf, np.float32)
        for (side, b, graph), rank in zip(sides, ranks, strict=True):
            place = side, b, rank, (graph.target, graph.source)[side]
            neighbour[place], pdf[place], weight[place] = (graph.source, graph.target)[side], graph.pdf, graph.weight
            ends[side, b, : graph.states] = (graph.initial, graph.final)[side]
        tables = _Tables(*map(torch.from_numpy, (neighbour, pdf, weight, ends)))
        return cls(graphs, tables, int(pdf.max(initial=0)) + 1)

    def to(self, device: torch.device) -> "GraphBatch":
        return GraphBatch(self.graphs, _Tables(*(to_device(table, device) for table in self.tables)), self.pdfs)


def rank_within(keys: NDArray) -> NDArray:
    """For each item, how many earlier ones have its key."""
    order = np.argsort(keys, kind="stable")
    ranks, ordered = np.empty(len(keys), np.int64), keys[order]
    ranks[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return ranks
