"""The TDT loss in stock torch: the RNN-T's body, with a sum over the TDT's paths in float64.

Every arc leads from a diagonal of the lattice, on which t + u is constant, to a later one. So the loops run over the
diagonals, and the tensors here have the axes (utterance, diagonal, column, arc).
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops.joint_rnnt import stock
from asr.ops.joint_rnnt.stock import working_dtype
from asr.ops.joint_rnnt.stock_lattice import Paths
from asr.ops.joint_rnnt.topology import BLANK, Topology
from asr.ops.transfer import to_device

__all__ = ["loss", "working_dtype"]


def sum_paths(scores: Tensor, frames: Tensor, labels: Tensor, topology: Topology) -> Paths:
    """Sum over the paths, given the log-probabilities (S, B, T, U + 1) of each cell's blank, label and durations."""
    _, batch, max_frames, columns = scores.shape
    device = scores.device
    token, step, duration = to_device(torch.tensor(topology.arcs), device).T
    t = torch.arange(max_frames, device=device)[:, None]
    u = torch.arange(columns, device=device)

    by_cell = scores.movedim(0, 3).double()
    landing = t[..., None] + step
    next_column = u[:, None] + token
    frames_of, labels_of = (x[:, None, None, None] for x in (frames, labels))
    stays_inside = (landing < frames_of) & (next_column <= labels_of)
    finishes = (landing == frames_of) & (next_column == labels_of) & (token == BLANK)
    weights = (by_cell[..., token] + by_cell[..., duration] - topology.sigma).where(stays_inside | finishes, -torch.inf)

    # One more diagonal and one more column stay -inf. They stand for all places outside the lattices.
    diagonals = max_frames + columns
    arcs = weights.new_full((batch, diagonals + 1, columns + 1, len(token)), -torch.inf)
    arcs[:, t + u, u] = weights
    hop = step + token
    alpha = _forward_sums(arcs, hop, token)
    beta = _backward_sums(arcs, hop, token, frames, labels)

    total = beta[:, 0, 0]
    divisor = total.masked_fill(total == -torch.inf, torch.inf)  # without a path, no arc is taken
    before = alpha[:, t + u, u] - divisor[:, None, None]
    after = beta[:, ((t + u)[..., None] + hop).clamp(max=diagonals), next_column]
    flows = (before[..., None] + weights + after).exp()
    scores_of_arc = F.one_hot(token, len(scores)) + F.one_hot(duration, len(scores))
    return Paths(total, (flows @ scores_of_arc.double()).movedim(3, 0))


def _forward_sums(arcs: Tensor, hop: Tensor, token: Tensor) -> Tensor:
    """Return the log-sum of the paths to each node. An arc moves on by `hop` diagonals and `token` columns."""
    _, diagonals, columns, count = arcs.shape
    arc = torch.arange(count, device=arcs.device)
    source_column = torch.arange(columns - 1, device=arcs.device)[:, None] - token
    alpha = torch.full_like(arcs[..., 0], -torch.inf)
    alpha[:, 0, 0].zero_()
    for diagonal in range(1, diagonals - 1):
        source = (diagonal - hop).clamp(min=-1)
        arriving = alpha[:, source, source_column] + arcs[:, source, source_column, arc]
        alpha[:, diagonal, :-1] = arriving.logsumexp(2)
    return alpha


def _backward_sums(arcs: Tensor, hop: Tensor, token: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
    """Return the log-sum of the paths from each node to its utterance's end."""
    _, diagonals, columns, _ = arcs.shape
    column = torch.arange(columns, device=arcs.device)
    target_column = column[:-1, None] + token
    on_last_diagonal = torch.arange(diagonals, device=arcs.device) == (frames + labels)[:, None]
    is_end = on_last_diagonal[..., None] & (column == labels[:, None, None])
    beta = torch.full_like(arcs[..., 0], -torch.inf).masked_fill_(is_end, 0)
    for diagonal in reversed(range(diagonals - 2)):
        target = (diagonal + hop).clamp(max=diagonals - 1)
        leaving = arcs[:, diagonal, :-1] + beta[:, target, target_column]
        beta[:, diagonal, :-1] = leaving.logsumexp(2).masked_fill(is_end[:, diagonal, :-1], 0)
    return beta


loss = partial(stock.loss, sum_paths=sum_paths)
