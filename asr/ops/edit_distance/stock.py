"""Edit distance in stock torch: one prefix minimum for each row of all pairs' tables.

It orders the candidates for a cell by one int64 key, as the Triton kernel in gpu.py does, which explains the method.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_BIAS = 2**20  # keeps each field of a key positive
_INSERTIONS = 2**20 - 1  # the mask of a key's lowest field
_COST_SHIFT = 41
_RANK_SHIFT = 20


def count_edits(ref: Tensor, hyp: Tensor, ref_lengths: Tensor, hyp_lengths: Tensor, counts: Tensor) -> None:
    column = torch.arange(ref.shape[1] + 1, device=ref.device)
    # Under compute-wer's tie rule a later insertion beats all before it, and a later diagonal loses to all before it.
    insertion_rank = (_BIAS - column) << _RANK_SHIFT
    diagonal_rank = (_BIAS + column[1:]) << _RANK_SHIFT
    one_edit = 1 << _COST_SHIFT
    without_rank = ~(one_edit - 1) | _INSERTIONS

    # A cell holds its cost minus its column, which deletions leave unchanged, and its count of insertions.
    row = ref.new_full((len(ref), len(column)), _BIAS << _COST_SHIFT)
    for index in range(hyp.shape[1]):
        by_insertion = row + (one_edit + 1) + insertion_rank
        by_diagonal = row[:, :-1] - one_edit * (ref == hyp[:, index, None]) + diagonal_rank
        entered = torch.minimum(by_insertion, F.pad(by_diagonal, (1, 0), value=2**62))
        next_row = entered.cummin(1).values & without_rank
        row = torch.where(index < hyp_lengths[:, None], next_row, row)

    last = row.gather(1, ref_lengths[:, None])[:, 0]
    cost = (last >> _COST_SHIFT) - _BIAS + ref_lengths
    inserted = last & _INSERTIONS
    deleted = inserted + ref_lengths - hyp_lengths
    counts.copy_(torch.stack([inserted, deleted, cost - inserted - deleted], 1))
