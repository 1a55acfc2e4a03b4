"""Graphs as `k2.Fsa`, and sums over their paths by `k2.intersect_dense`."""

from __future__ import annotations

import k2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_NO_LIMIT = 2**31 - 1  # at its own limits, k2 narrows the beam by itself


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


def path_sums(outputs: Tensor, frames: Tensor, fsas: list[k2.Fsa], beam: float) -> tuple[Tensor, Tensor]:
    """Return (B) log-likelihoods and (B, T, pdfs) posteriors, with one acceptor for each utterance or one for all.

    Paths that score `beam` below the best are left out. Each of `frames` is at least 1.
    """
    order = frames.cpu().argsort(descending=True)  # as k2 demands
    segments = torch.stack([order, torch.zeros_like(order), frames.cpu()[order]], 1).int()
    graphs = k2.create_fsa_vec([fsas[index % len(fsas)] for index in order.tolist()]).to(outputs.device)
    with torch.enable_grad():
        leaf = outputs.detach().float().requires_grad_()
        lattices = k2.intersect_dense(graphs, k2.DenseFsaVec(leaf, segments), beam, _NO_LIMIT, _NO_LIMIT)
        totals = lattices.get_tot_scores(use_double_scores=True, log_semiring=True)
        (posteriors,) = torch.autograd.grad(totals, leaf, totals.isfinite().to(totals.dtype))
    return totals.detach()[order.argsort().to(totals.device)].float(), posteriors
