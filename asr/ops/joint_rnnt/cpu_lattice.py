"""Sums over the paths of a batch's lattices in numba, in float64, for any `Topology`."""

import math
from dataclasses import dataclass

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.joint_rnnt.topology import LABEL, Topology

_NEVER = 1e-100  # a cell with fewer visits passes none on, which keeps the numbers from becoming subnormal


@dataclass(frozen=True)
class Lattices:
    """The shapes and the labels of a batch's lattices, whose cells lie in a padded (B, T, U + 1)."""

    topology: Topology
    frames: Tensor
    labels: Tensor
    max_frames: int
    columns: int  # U + 1
    next_label: NDArray  # for the flattened (B, U + 1): the label that leaves a column, or blank

    @classmethod
    def of(cls, targets: Tensor, frames: Tensor, labels: Tensor, max_frames: int, topology: Topology) -> "Lattices":
        """Describe the lattices of a padded batch."""
        columns = targets.shape[1] + 1
        has_label = torch.arange(columns) < labels[:, None]
        next_label = F.pad(targets.long(), (0, 1)).where(has_label, topology.blank)
        return cls(topology, frames.long(), labels.long(), max_frames, columns, next_label.flatten().numpy())


def possible_cells(lattices: Lattices) -> Tensor:
    """Mark the cells (B, T, U + 1) outside the padding that leave enough frames for the labels before and after."""
    pace = min(arc.frames for arc in lattices.topology.arcs if arc.token == LABEL)
    t = torch.arange(lattices.max_frames)[:, None]
    u = torch.arange(lattices.columns)
    labels_left = lattices.labels[:, None, None] - u
    last_frame = lattices.frames[:, None, None] - (pace * labels_left).clamp(min=1)
    return (labels_left >= 0) & (t >= pace * u) & (t <= last_frame)


def sum_paths(scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
    """Return each utterance's log-likelihood, and the posterior of each of the `scores` (B, T, U + 1, S).

    Without a path, the log-likelihood is -inf and the posteriors are 0.
    """
    topology = lattices.topology
    arcs = np.array(topology.arcs)
    posteriors = torch.zeros_like(scores)
    totals = []
    for b, (frames, labels) in enumerate(zip(lattices.frames.tolist(), lattices.labels.tolist(), strict=True)):
        shares = np.empty((frames, labels + 1, len(arcs)))
        totals.append(_share_out(scores[b].numpy(), arcs, topology.monotonic, topology.sigma, shares))
        _follow(shares, arcs, posteriors[b].numpy())
    return torch.tensor(totals, dtype=scores.dtype), posteriors


@numba.njit(cache=True, nogil=True)
def _share_out(scores: NDArray, arcs: NDArray, label_may_end: bool, sigma: float, shares: NDArray) -> float:
    """Return the log-sum of all paths, and fill `shares` with the share of each cell's visits that each arc takes."""
    frames, columns, count = shares.shape
    beta = np.empty((frames, columns))  # the log-sum of the ways to finish from each cell
    ways = np.empty(count)
    for t in range(frames - 1, -1, -1):
        for u in range(columns - 1, -1, -1):
            peak = -1e300  # finite, so that differences never give NaN
            for k in range(count):
                token = arcs[k, 0]
                next_t = t + arcs[k, 1]
                next_u = u + token
                way = -np.inf
                if next_t < frames and next_u < columns:
                    way = beta[next_t, next_u] + scores[t, u, token] - sigma
                elif next_t == frames and next_u == columns - 1 and (token != LABEL or label_may_end):
                    way = scores[t, u, token] - sigma
                if arcs[k, 2]:
                    way += scores[t, u, arcs[k, 2]]
                ways[k] = way
                peak = way if way > peak else peak
            total = 0.0
            for k in range(count):
                ways[k] = 0.0 if ways[k] - peak < -700 else math.exp(ways[k] - peak)
                total += ways[k]
            beta[t, u] = peak + math.log(total) if total else -np.inf
            inverse = 1 / total if total else 0.0
            for k in range(count):
                shares[t, u, k] = ways[k] * inverse
    return beta[0, 0]


@numba.njit(cache=True, nogil=True)
def _follow(shares: NDArray, arcs: NDArray, posteriors: NDArray) -> None:
    """Send one visit from the first cell along the arcs, and add what each carries to its scores' posteriors."""
    frames, columns, count = shares.shape
    visits = np.zeros((frames, columns))
    visits[0, 0] = 1
    for t in range(frames):
        for u in range(columns):
            if visits[t, u] < _NEVER:
                continue
            for k in range(count):
                token = arcs[k, 0]
                flow = visits[t, u] * shares[t, u, k]
                posteriors[t, u, token] += flow
                if arcs[k, 2]:
                    posteriors[t, u, arcs[k, 2]] += flow
                if t + arcs[k, 1] < frames and u + token < columns:
                    visits[t + arcs[k, 1], u + token] += flow
