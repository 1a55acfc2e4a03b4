"""Sums up all steps so far for TensorBoard, as heat maps and as tables of the largest steps."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from asr.board import dashboard, heat_maps
from asr.board.events import EventFile
from asr.board.heat_maps import LayerHistory
from asr.optim.logs.largest_steps import LargeStep, LargestSteps, as_table
from asr.optim.pipeline import Pipeline
from asr.optim.report import StepReport

_GROUP = "at_a_glance"  # TensorBoard sorts groups by name, so this one comes before those of the curves
# Each writing waits until the run has grown by both of these, so that a million steps get about a hundred.
_FEWEST_NEW_STEPS = 500
_LEAST_GROWTH = 0.05


class Overview:
    """Keeps a summary of fixed size. Checkpoints hold it, so that a resumed run shows what an unbroken one would."""

    def __init__(self, optimizer: Pipeline) -> None:
        self.layers = optimizer.layer_names
        self._has_caps = any(
            group[cap] < math.inf for group in optimizer.param_groups for cap in ("max_change", "max_change_per_layer")
        )
        self._relative_change = LayerHistory(len(self.layers))
        self._caps = LayerHistory(1 + len(self.layers))
        self._largest = LargestSteps()
        self._written_step = 0
        self._written_tables: dict[str, list[LargeStep]] = {}

    def add(
        self, steps: Sequence[int], reports: StepReport, losses: Sequence[float | None], ids: Sequence[list[str]]
    ) -> None:
        """Take in these steps. `reports` is on the CPU, and every argument has an entry for each step."""
        factors = torch.column_stack([reports.model_factor, reports.layer_factor])
        self._relative_change.add(steps, reports.layer_relative_change.numpy())
        self._caps.add(steps, factors.reciprocal().numpy())
        self._largest.add(steps, reports, losses, ids)

    def is_due(self) -> bool:
        """Return whether enough steps have been added since the last writing."""
        new_steps = self._relative_change.last_step - self._written_step
        return new_steps >= max(_FEWEST_NEW_STEPS, _LEAST_GROWTH * self._written_step)

    def write(self, events: EventFile) -> None:
        """Write the heat maps and any table that has changed, unless no step has been added since the last time."""
        step = self._relative_change.last_step
        if step == self._written_step:
            return
        self._written_step = step
        if events.folder is None:
            return
        marked = [entry.step for entry in self._largest.by_change[:1]]
        picture = heat_maps.draw_relative_change(self._relative_change, self.layers, marked)
        events.add_summary(step, dashboard.picture(f"{_GROUP}/relative_change", picture))
        if self._has_caps:
            picture = heat_maps.draw_caps(self._caps, ["whole model", *self.layers], marked)
            events.add_summary(step, dashboard.picture(f"{_GROUP}/caps", picture))
        tables = {"largest_changes": self._largest.by_change, "largest_gradient_jumps": self._largest.by_jump}
        for name, entries in tables.items():
            if entries and entries != self._written_tables.get(name):
                events.add_summary(step, dashboard.table(f"{_GROUP}/{name}", as_table(entries)))
        self._written_tables = tables
        events.flush()

    def state_dict(self) -> dict[str, Any]:
        return {
            "relative_change": self._relative_change.state_dict(),
            "caps": self._caps.state_dict(),
            "largest": self._largest.state_dict(),
            "written_step": self._written_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._relative_change.load_state_dict(state["relative_change"])
        self._caps.load_state_dict(state["caps"])
        self._largest.load_state_dict(state["largest"])
        self._written_step = state["written_step"]
