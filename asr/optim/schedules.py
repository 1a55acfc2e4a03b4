"""Learning-rate schedules. Each gives the rate of an update, counted from 1."""

import math
from dataclasses import dataclass
from typing import Protocol

from asr.errors import check_fields, check_range


@dataclass(frozen=True)
class Horizon:
    steps_per_epoch: int
    total_steps: int

    def epoch(self, step: int) -> int:
        """The epoch of an update; both count from 1."""
        return (step - 1) // self.steps_per_epoch + 1


class Schedule(Protocol):
    def rate(self, peak: float, step: int, horizon: Horizon) -> float: ...

    def warmup_steps(self, horizon: Horizon) -> int: ...


@dataclass(frozen=True)
class Cosine:
    """A linear rise, then half a cosine. With `final=1` the rate stays constant after the rise."""

    warmup: float = 0.05  # share of all steps
    final: float = 0.02  # the last rate, as a share of the peak

    def __post_init__(self) -> None:
        check_fields(self, "warmup final", 0, 1)

    def warmup_steps(self, horizon: Horizon) -> int:
        return round(self.warmup * horizon.total_steps)

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        rise = self.warmup_steps(horizon)
        if step <= rise:
            return peak * step / rise
        done = min(1, (step - rise - 1) / max(1, horizon.total_steps - rise - 1))
        return peak * (self.final + (1 - self.final) * (1 + math.cos(math.pi * done)) / 2)


@dataclass(frozen=True)
class WarmupHoldDecay:
    """MLPerf's RNN-T schedule: a linear rise, a hold, then one drop an epoch."""

    warmup_epochs: int = 6
    hold_epochs: int = 40
    decay: float = 0.935
    min_lr: float = 1e-5

    def __post_init__(self) -> None:
        check_fields(self, "warmup_epochs hold_epochs min_lr", 0)
        check_range("decay", self.decay, 0, 1, above=True)

    def warmup_steps(self, horizon: Horizon) -> int:
        return self.warmup_epochs * horizon.steps_per_epoch

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        rise, flat_epochs = self.warmup_steps(horizon), self.warmup_epochs + self.hold_epochs
        factor = (step + 1) / (rise + 1) if step < rise else self.decay ** max(0, horizon.epoch(step) - flat_epochs)
        return max(factor * peak, self.min_lr)


@dataclass(frozen=True)
class EpochDecay:
    """Kaldi's schedule: the first epoch runs at the peak, and each later one at `decay` times the one before."""

    decay: float = 0.4

    def __post_init__(self) -> None:
        check_range("decay", self.decay, 0, 1, above=True)

    def warmup_steps(self, horizon: Horizon) -> int:
        return 0

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        return peak * self.decay ** (horizon.epoch(step) - 1)
