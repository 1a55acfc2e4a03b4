"""Suggests values for the caps on a step's change, from the sizes of the steps that a run has taken."""

import math
from collections import Counter
from decimal import ROUND_FLOOR, Context
from typing import Any, NamedTuple

import torch

from asr.optim import Pipeline, StepReport

CAPS = ("max_change_per_layer", "max_change")
ACTS_ON = 0.1  # the fraction of the steps that a suggested cap is meant to shrink

_TWO_DIGITS = Context(prec=2, rounding=ROUND_FLOOR)


class Suggestion(NamedTuple):
    """A value for one cap.

    Attributes:
        key: The setting that takes the value.
        value: The cap, with two significant digits.
        reached: The number of steps that were at least that large.
        steps: The number of steps that were measured.
    """

    key: str
    value: float
    reached: int
    steps: int


class StepSizes:
    """Counts the steps by the size that each cap compares with its bound.

    Sizes are rounded down to two significant digits, so the counts stay small however long the run is.
    """

    def __init__(self, optimizer: Pipeline) -> None:
        self._counts = {cap: Counter[float]() for cap in CAPS}
        self._keys = {cap: f"optim.{cap}" for cap in CAPS}
        # An override of the optimizer's cap does not reach the layers whose parameter group has a cap of its own.
        layer_caps = torch.tensor(optimizer.layer_caps, dtype=torch.float64)
        usual = optimizer.defaults["max_change_per_layer"]
        self._layers = layer_caps == usual
        if usual == math.inf or not self._layers.any():
            self._layers = layer_caps < math.inf
            self._keys["max_change_per_layer"] = "optim.groups.NAME.max_change_per_layer"

    def add(self, reports: StepReport) -> None:
        """Count these steps, but for those that were skipped or moved nothing. `reports` has a row for each."""
        sizes = {
            "max_change_per_layer": reports.layer_proposed_change.where(self._layers, 0).amax(1),
            "max_change": (reports.layer_proposed_change * reports.layer_factor).norm(dim=1),
        }
        for cap, of_steps in sizes.items():
            taken = of_steps[~reports.skipped & of_steps.isfinite() & (of_steps > 0)]
            self._counts[cap].update(float(_TWO_DIGITS.create_decimal(size)) for size in taken.tolist())

    def suggestion(self, cap: str) -> Suggestion | None:
        """Return the largest value that a tenth of the steps have reached, or None if no step has been counted."""
        counts = self._counts[cap]
        steps = counts.total()
        reached = 0
        for size in sorted(counts, reverse=True):
            reached += counts[size]
            if reached / steps >= ACTS_ON:
                return Suggestion(self._keys[cap], size, reached, steps)
        return None

    def state_dict(self) -> dict[str, Any]:
        return {cap: dict(counts) for cap, counts in self._counts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts = {cap: Counter(state[cap]) for cap in CAPS}
