"""Graphs as `k2.Fsa`, and sums over their paths by `k2.intersect_dense`."""

from __future__ import annotations

import k2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_NO_LIMIT = 2**31 - 1  # at its own limits, k2 narrows the beam by itself
_USUAL_BUDGET = 50_000_000  # lattice arcs, which take about 4 GB
_LARGEST_COUNT = 2**16 - 1  # k2 keeps states, frames and labels in 16 bits, and lets them overflow


class TooLarge(ValueError):
    """The lattice of a single utterance is over a limit.

    Args:
        message: The sizes that are over the limit.
        budget_needed: The number of arcs that would be enough, or None if the limit is k2's own.
    """

    def __init__(self, message: str, budget_needed: int | None) -> None:
        super().__init__(message)
        self.budget_needed = budget_needed


def to_fsa(source: NDArray, target: NDArray, pdf: NDArray, weight: NDArray, initial: NDArray, final: NDArray) -> k2.Fsa:
    """Convert a graph's arrays to an acceptor whose labels are the pdfs, so that 0 is not epsilon.

    k2 has one start state and one final state, so both are added.
    """
    states = len(initial)
    opening = np.isfinite(initial[source])
    # State 0 has a copy of each arc that can start a path, and ends the paths of no frames.
    final = np.append(np.logaddexp.reduce(initial + final), final)
    closing = np.flatnonzero(np.isfinite(final))
    columns = [
        np.concatenate([np.zeros(opening.sum()), source + 1, closing]),
        np.concatenate([target[opening] + 1, target + 1, np.full(len(closing), states + 1)]),
        np.concatenate([pdf[opening], pdf, np.full(len(closing), -1)]),
        np.concatenate([(initial[source] + weight)[opening], weight, final[closing]]).astype(np.float32).view(np.int32),
    ]
    if not len(closing):  # k2 finds its final state by the arcs into it; nothing leads to this arc
        columns = [np.append(column, value) for column, value in zip(columns, (states + 1, states + 2, -1, 0))]
    arcs = np.stack(columns, 1).astype(np.int32)
    return k2.arc_sort(k2.Fsa(torch.from_numpy(arcs[np.argsort(arcs[:, 0], kind="stable")])))


def budget_for(fsa: k2.Fsa, frames: int, max_arcs: int | None) -> int:
    """Return the most lattice arcs of a part that holds this utterance, or raise `TooLarge`.

    That is `max_arcs`. If it is None, it is a usual budget, or what the utterance needs if that is more.
    """
    states = fsa.shape[0]
    last_pdf = int(fsa.labels.max())
    # k2 adds a frame for the final arc, and 1 to each label.
    for name, count, most in (
        ("states", states, _LARGEST_COUNT),
        ("frames", frames, _LARGEST_COUNT - 1),
        ("pdfs", last_pdf + 1, _LARGEST_COUNT),
    ):
        if count > most:
            raise TooLarge(f"k2 takes at most {most:,} {name}, and would get {count:,}", budget_needed=None)
    arcs = _lattice_arcs(fsa.num_arcs, frames)
    if arcs > (max_arcs or _NO_LIMIT):
        raise TooLarge(
            f"{frames:,} frames through a graph of {fsa.num_arcs:,} arcs make a lattice of up to {arcs:,} arcs",
            budget_needed=arcs if arcs <= _NO_LIMIT else None,
        )
    return max_arcs or max(arcs, _USUAL_BUDGET)


def _lattice_arcs(graph_arcs: int, frames: int) -> int:
    """Return the most arcs that a lattice can have. At a flat start, the beam prunes hardly any of them."""
    return graph_arcs * (frames + 1)


def _split(frames: list[int], fsas: list[k2.Fsa], max_arcs: int | None) -> list[list[int]]:
    """Divide the utterances into parts whose lattices keep within their budget, each longest first for k2."""
    parts: list[list[int]] = []
    graph_arcs = 0
    for index in sorted(range(len(frames)), key=frames.__getitem__, reverse=True):
        budget = budget_for(fsas[index], frames[index], max_arcs)
        graph_arcs += fsas[index].num_arcs
        # k2 sizes its tables of states by the part's longest utterance.
        if parts and _lattice_arcs(graph_arcs, frames[parts[-1][0]]) <= budget:
            parts[-1].append(index)
        else:
            parts.append([index])
            graph_arcs = fsas[index].num_arcs
    return parts


def path_sums(
    outputs: Tensor, frames: Tensor, fsas: list[k2.Fsa], beam: float, max_arcs: int | None = _NO_LIMIT
) -> tuple[Tensor, Tensor]:
    """Return (B) log-likelihoods and (B, T, pdfs) posteriors, with one acceptor for each utterance or one for all.

    Paths that score `beam` below the best are left out. Each of `frames` is at least 1. The batch is computed in
    parts, which does not change the results. `budget_for` says how `max_arcs` limits their size.
    """
    lengths = frames.tolist()
    fsas = fsas * len(lengths) if len(fsas) == 1 else fsas
    totals = outputs.new_empty(len(lengths), dtype=torch.float32)
    posteriors = torch.empty_like(outputs, dtype=torch.float32)
    for part in _split(lengths, fsas, max_arcs):
        totals[part], posteriors[part] = _sum_part(
            outputs.detach()[part], [lengths[index] for index in part], [fsas[index] for index in part], beam
        )
    return totals, posteriors


def _sum_part(outputs: Tensor, frames: list[int], fsas: list[k2.Fsa], beam: float) -> tuple[Tensor, Tensor]:
    """Return the log-likelihoods and posteriors of one part. Its backward pass is done here, to free its lattices."""
    segments = torch.tensor([(row, 0, count) for row, count in enumerate(frames)], dtype=torch.int32)
    graphs = k2.create_fsa_vec(fsas).to(outputs.device)
    with torch.enable_grad():
        leaf = outputs.float().requires_grad_()
        lattices = k2.intersect_dense(graphs, k2.DenseFsaVec(leaf, segments), beam, _NO_LIMIT, _NO_LIMIT)
        totals = lattices.get_tot_scores(use_double_scores=True, log_semiring=True)
        (posteriors,) = torch.autograd.grad(totals, leaf, totals.isfinite().to(totals.dtype))
    return totals.detach().float(), posteriors
