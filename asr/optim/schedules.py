"""Learning-rate schedules. Each gives the learning rate of a step, and steps count from 1."""

import math
from dataclasses import dataclass
from typing import Protocol

from asr.errors import check_fields, check_range


@dataclass(frozen=True)
class Horizon:
    """The length of a training run.

    Attributes:
        steps_per_epoch: The number of optimizer steps in one epoch.
        total_steps: The number of optimizer steps in the whole run.
    """

    steps_per_epoch: int
    total_steps: int

    @classmethod
    def of(cls, steps_per_epoch: int, epochs: int, max_steps: int | None = None) -> "Horizon":
        """Return the length of a run that ends after `epochs` or after `max_steps`, whichever comes first."""
        steps = epochs * steps_per_epoch
        return cls(steps_per_epoch, min(steps, max_steps or steps))

    def epoch(self, step: int) -> int:
        """Return the epoch that a step belongs to. Both count from 1."""
        return (step - 1) // self.steps_per_epoch + 1


class Schedule(Protocol):
    """The interface of a learning-rate schedule."""

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        """Return the learning rate of a step, given the peak learning rate."""
        ...

    def warmup_steps(self, horizon: Horizon) -> int:
        """Return the number of steps over which the learning rate rises to its peak."""
        ...


@dataclass(frozen=True)
class Cosine:
    """A linear warm-up, and then half a cosine down to a final learning rate.

    Attributes:
        warmup: The length of the warm-up, as a fraction of all steps.
        final: The last step's learning rate, as a fraction of the peak. With 1, it stays constant after the warm-up.
    """

    warmup: float = 0.05
    final: float = 0.02

    def __post_init__(self) -> None:
        check_fields(self, "warmup final", 0, 1)

    def warmup_steps(self, horizon: Horizon) -> int:
        return round(self.warmup * horizon.total_steps)

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        warmup_steps = self.warmup_steps(horizon)
        if step <= warmup_steps:
            return peak * step / warmup_steps
        decay_steps = max(1, horizon.total_steps - warmup_steps - 1)
        done = min(1, (step - warmup_steps - 1) / decay_steps)
        return peak * (self.final + (1 - self.final) * (1 + math.cos(math.pi * done)) / 2)


@dataclass(frozen=True)
class WarmupStableDecay:
    """A linear warm-up, a hold at the peak, and a linear decay at the very end. It suits runs that may be extended.

    Only the decay depends on the length of the run, so until it begins, a run takes the same steps as any longer one.

    Attributes:
        warmup_epochs: The number of epochs over which the learning rate rises to its peak. It may be a fraction.
        decay_share: The length of the decay, as a fraction of all steps.
        final: The last step's learning rate, as a fraction of the peak.
    """

    warmup_epochs: float = 1.0
    decay_share: float = 0.2
    final: float = 0.02

    def __post_init__(self) -> None:
        check_range("warmup_epochs", self.warmup_epochs, 0)
        check_fields(self, "decay_share final", 0, 1)

    def warmup_steps(self, horizon: Horizon) -> int:
        return round(self.warmup_epochs * horizon.steps_per_epoch)

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        warmup_steps = self.warmup_steps(horizon)
        rising = step / warmup_steps if step < warmup_steps else 1.0
        decay_steps = round(self.decay_share * horizon.total_steps)
        steps_left = max(0, horizon.total_steps - step)
        falling = self.final + (1 - self.final) * steps_left / decay_steps if steps_left < decay_steps else 1.0
        return peak * min(rising, falling)  # in a very short run, the decay begins before the warm-up has ended


@dataclass(frozen=True)
class WarmupHoldDecay:
    """The schedule of MLPerf's RNN-T: a linear warm-up, a hold at the peak, and then one drop in every epoch.

    Attributes:
        warmup_epochs: The number of epochs over which the learning rate rises to its peak.
        hold_epochs: The number of epochs for which it then stays at the peak.
        decay: It is multiplied by this at the start of every later epoch.
        min_lr: It is never lower than this, not even during the warm-up.
    """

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
        warmup_steps = self.warmup_steps(horizon)
        if step < warmup_steps:
            factor = (step + 1) / (warmup_steps + 1)
        else:
            drops = max(0, horizon.epoch(step) - self.warmup_epochs - self.hold_epochs)
            factor = self.decay**drops
        return max(factor * peak, self.min_lr)


@dataclass(frozen=True)
class EpochDecay:
    """Kaldi's schedule: the first epoch runs at the peak learning rate, and each later one at a lower one.

    Attributes:
        decay: The learning rate is multiplied by this from one epoch to the next.
    """

    decay: float = 0.4

    def __post_init__(self) -> None:
        check_range("decay", self.decay, 0, 1, above=True)

    def warmup_steps(self, horizon: Horizon) -> int:
        return 0

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        return peak * self.decay ** (horizon.epoch(step) - 1)


@dataclass(frozen=True)
class InverseRoot:
    """The Transformer's schedule: a linear warm-up, after which the learning rate falls with the root of the step.

    It does not depend on the length of the run.

    Attributes:
        peak_step: The step at which the learning rate reaches its peak.
    """

    peak_step: int = 15000

    def __post_init__(self) -> None:
        check_range("peak_step", self.peak_step, 1)

    def warmup_steps(self, horizon: Horizon) -> int:
        return self.peak_step

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        return peak * min(step / self.peak_step, math.sqrt(self.peak_step / step))


@dataclass(frozen=True)
class Eden:
    """icefall's schedule: after a warm-up, the learning rate falls with both the steps and the epochs that are done.

    It does not depend on the length of the run. The defaults are those of the Zipformer on 960 hours of speech.

    Attributes:
        lr_batches: The learning rate is multiplied by (1 + (step / this)²) to the power of -1/4.
        lr_epochs: It is also multiplied by (1 + (finished epochs / this)²) to the power of -1/4.
        warmup_batches: The number of steps over which a third factor rises linearly to 1.
        warmup_start: The value from which that factor rises.
    """

    lr_batches: float = 7500.0
    lr_epochs: float = 3.5
    warmup_batches: int = 500
    warmup_start: float = 0.1

    def __post_init__(self) -> None:
        check_fields(self, "lr_batches lr_epochs", 0, above=True)
        check_range("warmup_batches", self.warmup_batches, 0)
        check_range("warmup_start", self.warmup_start, 0, 1)

    def warmup_steps(self, horizon: Horizon) -> int:
        return self.warmup_batches

    def rate(self, peak: float, step: int, horizon: Horizon) -> float:
        by_steps = math.hypot(1, step / self.lr_batches) ** -0.5
        by_epochs = math.hypot(1, (horizon.epoch(step) - 1) / self.lr_epochs) ** -0.5
        warmed = step / self.warmup_batches if step < self.warmup_batches else 1.0
        return peak * by_steps * by_epochs * (self.warmup_start + (1 - self.warmup_start) * warmed)
