"""ScaledAdam's limit on the gradient, which follows the median of recent norms."""

import math
from typing import Any

import torch
from torch import Tensor

_EARLY_STEPS = (10, 20, 40)  # these set a provisional limit, twice as loose, while the first period is still filling


class MedianClipping:
    """The recent norms and the limit that they gave. All of it is on the device, so no decision waits for a GPU."""

    def __init__(self) -> None:
        self._steps = torch.zeros((), dtype=torch.int64)
        self._norms = torch.zeros(0, dtype=torch.float64)  # a ring: that of step k is at k modulo the period
        self._limit = torch.full((), math.inf, dtype=torch.float64)

    def factor(self, norm: Tensor, finite: Tensor, scale: float, period: int) -> Tensor:
        """Record this step's norm, and return the factor that keeps it within `scale` times the median."""
        if len(self._norms) != period:  # at the first step, or since the period was changed
            self._steps = norm.new_zeros((), dtype=torch.int64)
            self._norms = norm.new_zeros(period)
            self._limit = norm.new_full((), math.inf)
        elif self._norms.device != norm.device:  # the model has been moved
            self.load_state_dict(self.state_dict(), norm.device)
        step = self._steps  # counted from 0, as in icefall
        counts = finite & (step > 0)  # the first step has no sizes of the weights to weight its norm by
        is_place = torch.arange(period, device=norm.device) == step % period
        torch.where(is_place & counts, norm, self._norms, out=self._norms)

        is_early = torch.zeros_like(finite)
        for early_step in _EARLY_STEPS:
            if early_step < period:
                is_early |= step == early_step
        recorded = torch.where(is_early, step, period)
        middle = period - recorded + 2 * (recorded // 4)  # the empty places hold 0, and so sort first
        median = self._norms.sort().values.index_select(0, middle[None])[0]
        limit = scale * median * (1 + is_early)
        limit = limit.where(median > 0, math.inf)  # a limit of 0 would stop all learning until the next median
        torch.where(counts & (is_early | (step % period == 0)), limit, self._limit, out=self._limit)
        self._steps += finite
        return torch.where(finite & (norm > self._limit), self._limit / norm, 1)

    def state_dict(self) -> dict[str, Tensor]:
        return {"steps": self._steps.clone(), "norms": self._norms.clone(), "limit": self._limit.clone()}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self._steps = state["steps"].to(device, torch.int64, copy=True)
        self._norms = state["norms"].to(device, torch.float64, copy=True)
        self._limit = state["limit"].to(device, torch.float64, copy=True)
