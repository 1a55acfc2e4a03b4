"""The denominator in stock torch: a loop over frames, with sparse products over all utterances at once.

It keeps one number for each frame, state and utterance, and nothing for each arc.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.lfmmi.bundles import bundles_of
from asr.ops.lfmmi.graph import Graph
from asr.ops.transfer import to_device

# A state's share of a frame. Below it, the backward pass could overflow.
_NEGLIGIBLE = {torch.float32: 1e-30, torch.float64: 1e-250}
_MOST_UTTERANCES = 64  # at once


class _SparseMatrix(NamedTuple):
    """A matrix in compressed rows. `embedding_bag` multiplies by one on every device, and adds in a fixed order."""

    columns: Tensor
    row_starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: NDArray, row_count: int, columns: NDArray, values: NDArray, like: Tensor) -> "_SparseMatrix":
        order = np.argsort(rows, kind="stable")
        row_starts = np.searchsorted(rows[order], np.arange(row_count))
        return cls(_indices(columns[order], like), _indices(row_starts, like), _floats(values[order], like))

    def times(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(self.columns, dense, self.row_starts, mode="sum", per_sample_weights=self.values)


class _Tables(NamedTuple):
    states_to_bundles: _SparseMatrix  # along the arcs
    bundles_to_sources: _SparseMatrix  # against them
    bundles_to_targets: _SparseMatrix
    bundles_to_pdfs: _SparseMatrix
    bundle_target: Tensor
    bundle_pdf: Tensor
    initial: Tensor  # this and the next two are columns (states, 1)
    final: Tensor
    occupancy: Tensor


def _indices(values: NDArray, like: Tensor) -> Tensor:
    return to_device(torch.from_numpy(values).int(), like.device)


def _floats(values: NDArray, like: Tensor) -> Tensor:
    return to_device(torch.from_numpy(values).to(like.dtype), like.device)


def _tables(graph: Graph, like: Tensor) -> _Tables:
    key = "stock", like.device, like.dtype
    if key not in graph._derived:
        source, bundle, probability, target, pdf = bundles_of(graph)
        every_bundle = np.arange(len(target))
        ones = np.ones(len(target))
        graph._derived[key] = _Tables(
            states_to_bundles=_SparseMatrix.of(bundle, len(target), source, probability, like),
            bundles_to_sources=_SparseMatrix.of(source, graph.states, bundle, probability, like),
            bundles_to_targets=_SparseMatrix.of(target, graph.states, every_bundle, ones, like),
            bundles_to_pdfs=_SparseMatrix.of(pdf, graph.pdfs, every_bundle, ones, like),
            bundle_target=_indices(target, like),
            bundle_pdf=_indices(pdf, like),
            initial=_floats(np.exp(graph.initial, dtype=np.float64), like)[:, None],
            final=_floats(np.exp(graph.final, dtype=np.float64), like)[:, None],
            occupancy=_floats(graph.occupancy(), like)[:, None],
        )
    tables: _Tables = graph._derived[key]
    return tables


def denominator(outputs: Tensor, frames: Tensor, graph: Graph, leak: float) -> tuple[Tensor, Tensor]:
    tables = _tables(graph, outputs)
    totals = outputs.new_empty(len(outputs), dtype=torch.float64)
    posteriors = torch.zeros_like(outputs)
    for first in range(0, len(outputs), _MOST_UTTERANCES):
        group = slice(first, first + _MOST_UTTERANCES)
        totals[group] = _sum_group(outputs[group], frames[group], tables, leak, posteriors[group, :, : graph.pdfs])
    return totals, posteriors


def _inverse(x: Tensor) -> Tensor:
    """Return 1 / x, with 0 for an utterance whose paths have all ended."""
    return x.reciprocal().masked_fill_(x == 0, 0)


def _sum_group(outputs: Tensor, frames: Tensor, tables: _Tables, leak: float, posteriors: Tensor) -> Tensor:
    """Return the utterances' log-likelihoods, and fill in their `posteriors`."""
    times = torch.arange(outputs.shape[1] + 1, device=outputs.device)[:, None]
    outputs = outputs.masked_fill((times[:-1] >= frames).T[..., None], 0)
    peaks = outputs.amax(2, keepdim=True)
    likelihoods = (outputs - peaks).exp_().permute(1, 2, 0).contiguous()  # (T, pdfs, B)
    restart = leak * tables.occupancy
    alpha, sums = _forward(likelihoods, tables, restart)

    last = alpha.gather(0, frames.expand(1, *alpha.shape[1:]))[0]
    ending = (last * tables.final).sum(0)
    _backward(likelihoods, alpha, _inverse(sums), times == frames, _inverse(ending), tables, restart, posteriors)
    scales = sums.where(times <= frames, 1).double().log().sum(0)
    return scales + ending.double().log() + peaks.double().sum((1, 2))


def _forward(likelihoods: Tensor, tables: _Tables, restart: Tensor) -> tuple[Tensor, Tensor]:
    """Return each state's share (T + 1, states, B) after the leak, and the sums (T + 1, B) that it is a share of."""
    max_frames, _, batch = likelihoods.shape
    alpha = likelihoods.new_empty(max_frames + 1, len(restart), batch)
    sums = likelihoods.new_empty(max_frames + 1, batch)
    smallest = torch.finfo(alpha.dtype).tiny
    arrived = tables.initial.expand(-1, batch)
    for t in range(max_frames + 1):
        total = torch.sum(arrived, 0, out=sums[t])
        shares = F.hardshrink(arrived / total.clamp(min=smallest), _NEGLIGIBLE[alpha.dtype])
        torch.add(shares, restart, out=alpha[t])
        if t < max_frames:
            flow = tables.states_to_bundles.times(alpha[t]).mul_(likelihoods[t].index_select(0, tables.bundle_pdf))
            arrived = tables.bundles_to_targets.times(flow)
    return alpha, sums


def _backward(
    likelihoods: Tensor, alpha: Tensor, scales: Tensor, ends_at: Tensor, end_scale: Tensor,
    tables: _Tables, restart: Tensor, posteriors: Tensor,
) -> None:  # fmt: skip
    """Fill in the posteriors (B, T, pdfs). An utterance's beta is 0 until the frame that it `ends_at`."""
    last_beta = tables.final * end_scale
    beta = torch.zeros_like(last_beta)
    for t in reversed(range(len(likelihoods))):
        beta = torch.where(ends_at[t + 1], last_beta, beta).masked_fill_(alpha[t + 1] == 0, 0)
        after = (beta + restart.T @ beta).mul_(scales[t + 1])
        onward = after.index_select(0, tables.bundle_target).mul_(likelihoods[t].index_select(0, tables.bundle_pdf))
        posteriors[:, t] = tables.bundles_to_pdfs.times(tables.states_to_bundles.times(alpha[t]).mul_(onward)).T
        beta = tables.bundles_to_sources.times(onward)
