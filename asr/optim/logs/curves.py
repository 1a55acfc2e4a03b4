"""Writes the reports of several steps as TensorBoard's curves. This file gives each figure its tag."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from asr.board.events import EventFile, ScalarTemplate
from asr.optim.report import StepReport


class Curves:
    """Writes one event for each step. All steps must have the same tags and the same layers.

    Args:
        events: The file to write to.
        layer_steps: The number of steps between two entries of the curves for single layers.
        trust_ratios: Whether to log LAMB's trust ratio of each tensor.
    """

    def __init__(self, events: EventFile, layer_steps: int, trust_ratios: bool) -> None:
        self._events = events
        self._layer_steps = layer_steps
        self._trust_ratios = trust_ratios
        self._templates: tuple[ScalarTemplate, ScalarTemplate] | None = None  # without and with the layers' tags

    def write(
        self, steps: Sequence[int], wall_times: Sequence[float], others: Mapping[str, Tensor], reports: StepReport
    ) -> None:
        """Write these steps. `reports` and the further figures in `others` are on the CPU, with a row for each."""
        whole_model = {**others, **_whole_model(reports)}
        by_layer = _by_layer(reports, self._trust_ratios)
        if self._templates is None:
            layer_tags = [f"{prefix}/{name}" for prefix, (names, _) in by_layer.items() for name in names]
            self._templates = ScalarTemplate([*whole_model]), ScalarTemplate([*whole_model, *layer_tags])
        without_layers, with_layers = self._templates
        rows = torch.column_stack([*whole_model.values(), *(values for _, values in by_layer.values())]).numpy()
        for step, wall_time, row in zip(steps, wall_times, rows, strict=True):
            if (step - 1) % self._layer_steps == 0:
                self._events.add_scalars(step, wall_time, with_layers, row)
            else:
                self._events.add_scalars(step, wall_time, without_layers, row[: len(whole_model)])
        self._events.flush()


def _whole_model(reports: StepReport) -> dict[str, Tensor]:
    return {
        "train/skipped": reports.skipped.float(),
        "grad/norm": reports.grad_norm,
        "grad/clip_factor": reports.clip_factor,
        "grad/clamped": reports.clamped,
        "change/proposed": reports.proposed_change,
        "change/total": reports.change,
        "change/model_factor": reports.model_factor,
        "change/constraint": reports.constraint_change,
    }


def _by_layer(reports: StepReport, trust_ratios: bool) -> dict[str, tuple[tuple[str, ...], Tensor]]:
    """Return, for each prefix of a tag, the names that follow it and their values."""
    figures = {
        "change/layer": (reports.layer_names, reports.layer_change),
        "layer_relative_change": (reports.layer_names, reports.layer_relative_change),
        "layer_grad_norm": (reports.layer_names, reports.layer_grad_norm),
        "layer_cap_factor": (reports.layer_names, reports.layer_factor),
    }
    if trust_ratios:
        figures["layer_trust_ratio"] = reports.tensor_names, reports.trust_ratio
    return figures
