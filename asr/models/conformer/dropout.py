"""Dropout that is quick on a CPU, where torch's own spends most of its time on drawing random numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16  # the values of the random number that each element gets
_ELEMENTS_A_DRAW = 4  # a draw has 64 bits


class Dropout(nn.Dropout):
    """torch's dropout, but a CPU cuts each random number into four, and rounds the probability down to 16 bits."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if not x.is_cpu:
            return F.dropout(x, self.p)
        dropped_levels = int(self.p * _LEVELS)
        kept = _random_levels(x.numel()).view(x.shape) >= dropped_levels - _LEVELS // 2
        factors = kept.view(torch.uint8).to(x.dtype)  # torch converts bytes faster than it converts booleans
        return x * factors.mul_(_LEVELS / (_LEVELS - dropped_levels))


def _random_levels(count: int) -> Tensor:
    """Return `count` numbers that are uniform over all 16-bit integers."""
    draws = (count + _ELEMENTS_A_DRAW - 1) // _ELEMENTS_A_DRAW
    limits = torch.iinfo(torch.int64)
    return torch.randint(limits.min, limits.max, (draws,)).view(torch.int16)[:count]
