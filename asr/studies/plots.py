"""Chooses the data of each chart in the HTML report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from asr.studies.charts import FULL_WIDTH, Bar, Line, heat_map, interval_chart, line_chart
from asr.studies.comparison import Comparison, error_rate
from asr.studies.curves import SAMPLES, SECONDS, Curve, read_curves
from asr.studies.groups import Group
from asr.studies.runs import Run
from asr.studies.sections import set_title

# TensorBoard tags. A factor of 1 means that the clip or cap did not act.
_TRAINING_LOSS = "train/loss"
_LAYER_CAP_PREFIX = "layer_cap_factor/"
_MODEL_CAP = "change/model_factor"
_PROPOSED_CHANGE = "change/proposed"
_APPLIED_CHANGE = "change/total"
_WHOLE_MODEL_BOUNDS = {"grad/clip_factor": "gradient clip", _MODEL_CAP: "whole-model cap"}

_LOSS_POINTS = 50
_CHANGE_POINTS = 220
_HEAT_MAP_COLUMNS = 160


@dataclass
class CaptionedChart:
    caption: str
    svg: Markup
    folded: bool = False


@dataclass(frozen=True)
class _RunCurves:
    group: Group
    run: Run
    curves: dict[str, Curve]

    @property
    def name(self) -> str:
        name = f"{self.group.label}, seed {self.run.seed}"
        return name if self.run.status == "finished" else f"{name} ({self.run.status})"

    @property
    def layer_cap_factors(self) -> dict[str, Curve]:
        return {
            tag.removeprefix(_LAYER_CAP_PREFIX): curve
            for tag, curve in self.curves.items()
            if tag.startswith(_LAYER_CAP_PREFIX)
        }


class Plots:
    """Draws the charts of a comparison. A method returns None, or an empty list, if the runs lack its data."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._metric = comparison.metric
        self._metric_name = comparison.metric.upper()

    def error_rates(self) -> Markup | None:
        """Draw each compared group's error rate, with its interval and its seeds."""
        comparison = self._comparison
        bars = []
        for group in comparison.compared:
            estimate = error_rate(group, comparison.set, self._metric)
            if estimate and np.isfinite(estimate.low):
                bar = Bar(
                    comparison.name(group),
                    low=max(float(estimate.low), 0),
                    mean=float(estimate.mean),
                    high=float(estimate.high),
                    css_class=self._colour_class(group),
                    dots=[run.sets[comparison.set].error_rate(self._metric) for run in group.scored(comparison.set)],
                )
                bars.append(bar)
        label = f"{set_title(comparison.set_name)} {self._metric_name}, %. Each dot is one seed."
        return interval_chart(bars, label) if bars else None

    def differences(self) -> Markup | None:
        """Draw the difference in error rate within each pair, with its interval."""
        comparison = self._comparison
        bars = []
        for pair in comparison.tested:
            estimate = pair.differences[self._metric]
            name = f"{comparison.name(pair.first)} − {comparison.name(pair.second)}"
            css_class = "detected" if pair.better(self._metric) else "undetected"
            bars.append(Bar(name, float(estimate.low), float(estimate.mean), float(estimate.high), css_class))
        label = f"Difference in {self._metric_name}, in points. A detected difference is coloured."
        return interval_chart(bars, label, with_zero=True) if bars else None

    def learning_rates(self) -> Markup | None:
        """Draw each system's dev error rate against its learning rate."""
        lines = []
        for system in self._comparison.systems:
            groups = [group for group in system.groups if group.learning_rate]
            scored = [group for group in groups if group.dev_error_rate is not None]
            if scored and system.chosen:
                line = Line(
                    x=np.array([group.learning_rate for group in scored]),
                    y=np.array([group.dev_error_rate for group in scored]),
                    css_class=f"{self._colour_class(system.chosen)} bold",
                    title=system.label,
                    ring=scored.index(system.chosen) if system.chosen in scored else None,
                    crosses=[group.learning_rate for group in groups if group.learning_rate and group.diverged],
                )
                lines.append(line)
        if not lines:
            return None
        x_label = "Peak learning rate. A ring marks the chosen one, and a cross one at which a run diverged."
        return line_chart(lines, x_label, f"Dev {self._metric_name}, %", log_x=True, width=FULL_WIDTH)

    def training_curves(self) -> list[Markup]:
        """Draw the dev error rate, dev loss and training loss of all compared runs, against samples and time."""
        y_labels = {
            f"dev/{self._metric}": f"Dev {self._metric_name}, %",
            "dev/loss": "Dev loss",
            _TRAINING_LOSS: "Training loss",
        }
        runs = [(group, run) for group in self._comparison.compared for run in group.runs if run.status != "duplicate"]
        logs = _read_logs(runs, list(y_labels))
        time_unit, seconds_per_unit = _time_unit(max((log.curves[SECONDS].values[-1] for log in logs), default=0))
        x_axes = (SAMPLES, "Samples", 1), (SECONDS, f"{time_unit} of training", seconds_per_unit)
        charts = []
        for x_tag, x_label, x_unit in x_axes:
            for tag, y_label in y_labels.items():
                lines = [self._curve_line(log, tag, x_tag, x_unit) for log in logs if tag in log.curves]
                if lines:
                    charts.append(line_chart(lines, x_label, y_label))
        return charts

    def _curve_line(self, log: _RunCurves, tag: str, x_tag: str, x_unit: float) -> Line:
        curve = log.curves[tag]
        if tag == _TRAINING_LOSS:
            curve = _downsample(curve, _LOSS_POINTS, np.mean)
        x = log.curves[x_tag].at(curve.steps) / x_unit
        return Line(x, curve.values, self._colour_class(log.group), log.name)

    def changes(self) -> list[CaptionedChart]:
        """Draw the proposed and the applied change of each compared group, and of any other in which a cap acted."""
        charts = []
        for log in self._optimizer_logs:
            if _PROPOSED_CHANGE not in log.curves or _APPLIED_CHANGE not in log.curves:
                continue
            caps = [curve for tag, curve in log.curves.items() if tag.startswith((_LAYER_CAP_PREFIX, _MODEL_CAP))]
            if _any_acted(caps) or log.group in self._comparison.compared:
                proposed = _downsample(log.curves[_PROPOSED_CHANGE], _CHANGE_POINTS, np.max)
                applied = _downsample(log.curves[_APPLIED_CHANGE], _CHANGE_POINTS, np.max)
                lines = [
                    Line(proposed.steps, proposed.values, "proposed", "proposed"),
                    Line(applied.steps, applied.values, self._colour_class(log.group), "applied"),
                ]
                charts.append(CaptionedChart(log.name, line_chart(lines, "Step", "Norm of the change")))
        return charts

    def caps(self) -> list[CaptionedChart] | None:
        """Draw a heat map for each group in which a clip or cap acted. Return None if no run has logged a step."""
        if not self._optimizer_logs:
            return None
        # A map with a row for each layer is tall, so only one of those starts unfolded.
        with_layers = [log.group for log in self._optimizer_logs if _any_acted(log.layer_cap_factors.values())]
        compared_with_layers = [group for group in with_layers if group in self._comparison.compared]
        unfolded = (compared_with_layers or with_layers)[:1]
        charts = []
        for log in self._optimizer_logs:
            rows = {name: log.curves[tag] for tag, name in _WHOLE_MODEL_BOUNDS.items() if tag in log.curves}
            if log.group in with_layers:
                rows |= log.layer_cap_factors
            if _any_acted(rows.values()):
                last_step = int(log.curves[SAMPLES].steps[-1])
                cuts = np.array([_largest_cuts(factors, last_step) for factors in rows.values()])
                folded = log.group in with_layers and log.group not in unfolded
                charts.append(CaptionedChart(log.name, heat_map(list(rows), cuts, last_step), folded))
        return charts

    @cached_property
    def _optimizer_logs(self) -> list[_RunCurves]:
        """One run of every group, chosen or not, since a cap may act only at learning rates that are too high."""
        runs = [(group, (group.ended or group.runs)[0]) for group in self._comparison.groups]
        return _read_logs(runs, [_LAYER_CAP_PREFIX, *_WHOLE_MODEL_BOUNDS, _PROPOSED_CHANGE, _APPLIED_CHANGE])

    def _colour_class(self, group: Group) -> str:
        """Return the CSS class that colours a group. A group that is not compared takes its system's colour."""
        compared = self._comparison.compared
        if group not in compared:
            group = self._comparison.system_of(group).chosen or group
        return f"s{compared.index(group)}"


def _read_logs(runs: list[tuple[Group, Run]], tag_prefixes: list[str]) -> list[_RunCurves]:
    logs = [_RunCurves(group, run, read_curves(run.path, tag_prefixes)) for group, run in runs]
    return [log for log in logs if log.curves]


def _time_unit(longest_seconds: float) -> tuple[str, int]:
    if longest_seconds > 3 * 3600:
        return "Hours", 3600
    if longest_seconds > 3 * 60:
        return "Minutes", 60
    return "Seconds", 1


def _downsample(curve: Curve, points: int, reduce: Callable[[NDArray], float]) -> Curve:
    """Cut a curve into at most `points` spans, and reduce each span's finite values to one, at its last step."""
    spans = np.array_split(np.arange(len(curve.steps)), min(points, len(curve.steps)))
    finite = [curve.values[span][np.isfinite(curve.values[span])] for span in spans]
    values = [reduce(each) if each.size else np.nan for each in finite]
    return Curve(np.array([curve.steps[span[-1]] for span in spans]), np.array(values))


def _any_acted(factors: Iterable[Curve]) -> bool:
    return any((curve.values < 1).any() for curve in factors)


def _largest_cuts(factors: Curve, last_step: int) -> NDArray:
    """Return, for each column of a heat map, the largest fraction that was cut off in its steps."""
    columns = min(_HEAT_MAP_COLUMNS, len(factors.steps))
    cuts = np.zeros(columns)
    column_of_step = np.clip((factors.steps - 1) * columns // max(last_step, 1), 0, columns - 1)
    np.fmax.at(cuts, column_of_step, 1 - factors.values)
    return cuts
