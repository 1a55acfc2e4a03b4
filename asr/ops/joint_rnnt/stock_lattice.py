"""The sum over a transducer lattice's paths in stock torch, in float64.

Node (t, u) has consumed t frames and u labels. Within a column u, paths move only by blanks, so one `logcumsumexp`
gives the whole column. The loop therefore runs over the labels, which are far fewer than the frames or the diagonals.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops.joint_rnnt.topology import Topology


class Paths(NamedTuple):
    log_likelihood: Tensor  # (B); -inf without a path
    posteriors: Tensor  # (S, B, T, U + 1): the probability that a path leaves a cell by an arc that has this score


def sum_paths(scores: Tensor, frames: Tensor, labels: Tensor, topology: Topology) -> Paths:
    """Sum over the paths, given the log-probabilities (2, B, T, U + 1) of each cell's blank and label."""
    blank, label = scores
    batch, max_frames, columns = blank.shape
    column = torch.arange(columns, device=blank.device)[:, None]
    real_frame = torch.arange(max_frames, device=blank.device) < frames[:, None]

    # From here on the axes are (column, utterance, frame). Free blanks carry a finished path through the padding.
    has_blank = real_frame & (column <= labels)[..., None]
    has_label = real_frame & (column < labels)[..., None]
    blank = blank.permute(2, 0, 1).double().where(has_blank, 0)
    label = label.permute(2, 0, 1).double().where(has_label, -torch.inf)[:-1]
    lag = 1 if topology.monotonic else 0  # the frames that a label consumes
    label = F.pad(label, (0, 1 - lag), value=-torch.inf)

    # The backward sums are the forward sums of the reversed lattice, so both run as one batch.
    first_column = torch.cat([torch.zeros_like(labels), columns - 1 - labels])
    both = _forward_sums(_beside_reversed(blank), _beside_reversed(label), column == first_column, lag)
    alpha = both[:, :batch]
    beta = both[:, batch:].flip(0, 2)

    total = beta[0, :, 0]
    before = alpha - total.masked_fill(total == -torch.inf, torch.inf)[:, None]  # without a path, no arc is taken
    by_blank = (before[..., :-1] + blank + beta[..., 1:]).exp().where(has_blank, 0)
    by_label = (before[:-1, :, :-1] + label[..., :max_frames] + beta[1:, :, lag : lag + max_frames]).exp()
    by_label = F.pad(by_label, (0, 0, 0, 0, 0, 1))
    return Paths(total, torch.stack([by_blank, by_label]).permute(0, 2, 3, 1))


def _beside_reversed(scores: Tensor) -> Tensor:
    return torch.cat([scores, scores.flip(0, 2)], 1)


def _forward_sums(blank: Tensor, label: Tensor, starts_here: Tensor, lag: int) -> Tensor:
    """Return the log-sum of the paths to each node. They start in the first row of the column that `starts_here`."""
    blanks_so_far = F.pad(blank.cumsum(2), (1, 0))
    rows = blanks_so_far.shape[2]
    # The loop works on sums from which the column's blanks so far are subtracted.
    gain = label + blanks_so_far[:-1, :, : rows - lag] - blanks_so_far[1:, :, lag:]
    entered = torch.full_like(blanks_so_far, -torch.inf)
    entered[:, :, 0].masked_fill_(starts_here, 0)
    sums = [entered[0].logcumsumexp(1)]
    for entries, label_gain in zip(entered[1:], gain, strict=True):
        entries[:, lag:].clamp_(min=sums[-1][:, : rows - lag] + label_gain)
        sums.append(entries.logcumsumexp(1))
    return torch.stack(sums) + blanks_so_far
