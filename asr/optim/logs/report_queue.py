"""Keeps the steps that a `ReportWriter` is given on their device, and writes many of them at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr.board import dashboard
from asr.board.events import EventFile
from asr.errors import UserError
from asr.optim.logs.curves import Curves
from asr.optim.logs.overview import Overview
from asr.optim.pipeline import Pipeline
from asr.optim.report import StepReport

_FORMAT = 1

Number = Tensor | float


class _Step(NamedTuple):
    step: int
    wall_time: float
    report: StepReport
    learning_rate: Number
    loss: Number | None
    ids: Any  # a list of texts, or a tensor that may be on the device


class _Scalars(NamedTuple):
    step: int
    wall_time: float
    values: Mapping[str, Number]


class ReportQueue:
    """The steps and the further scalars that have not been written yet. The file is made when the first ones are."""

    def __init__(self, optimizer: Pipeline, folder: Path, flush_steps: int, layer_steps: int) -> None:
        self._optimizer = optimizer
        self._folder = folder
        self._flush_steps = flush_steps
        self._layer_steps = layer_steps
        self._steps: list[_Step] = []
        self._scalars: list[_Scalars] = []
        self._events: EventFile | None = None
        self._curves: Curves | None = None
        self._overview = Overview(optimizer)
        self._tensor_names = optimizer.tensor_names

    def add_step(
        self,
        step: int,
        wall_time: float,
        report: StepReport,
        learning_rate: Number,
        loss: Number | None,
        ids: Iterable[object],
    ) -> None:
        if report.tensor_names != self._tensor_names:
            self._follow_new_parameters()
        report = replace(report, values=report.values.clone())  # the replay of a CUDA graph overwrites them
        if isinstance(ids, str):
            ids = [ids]
        kept_ids = ids.detach().clone() if isinstance(ids, Tensor) else list(map(str, ids))
        self._steps.append(_Step(step, wall_time, report, learning_rate, loss, kept_ids))
        if len(self._steps) >= self._flush_steps:
            self.flush()

    def add_scalars(self, step: int, wall_time: float, values: Mapping[str, Number]) -> None:
        self._scalars.append(_Scalars(step, wall_time, values))
        if self._scalars[-1].step - self._scalars[0].step >= self._flush_steps:
            self.flush()

    def _follow_new_parameters(self) -> None:
        """Finish the heat maps of the earlier layers, and begin new ones, since a parameter group has been added."""
        self._write_everything()
        self._curves = None
        self._overview = Overview(self._optimizer)
        self._tensor_names = self._optimizer.tensor_names

    def flush(self) -> None:
        """Fetch what is queued from the device, and write it."""
        steps = self._steps
        scalars = self._scalars
        if not (steps or scalars):
            return
        self._steps = []
        self._scalars = []
        # A resumed run may score its checkpoint before it trains, which must not erase the step of that checkpoint.
        events = self._opened(first_step=steps[0].step if steps else scalars[0].step + 1)
        if steps:
            self._write_steps(events, steps)
        values = iter(_fetched([value for entry in scalars for value in entry.values.values()]))
        for entry in scalars:
            events.add_summary(
                entry.step, dashboard.scalars({tag: next(values) for tag in entry.values}), entry.wall_time
            )
        events.flush()
        if self._overview.is_due():
            self._overview.write(events)

    def _opened(self, first_step: int) -> EventFile:
        if self._events is None:
            self._events = EventFile(self._folder, first_step)
            self._events.add_summary(first_step, dashboard.layout())
        return self._events

    def _write_steps(self, events: EventFile, queued: list[_Step]) -> None:
        steps = [entry.step for entry in queued]
        values = torch.stack([entry.report.values for entry in queued]).float().cpu()
        reports = replace(queued[0].report, values=values)
        learning_rates = torch.tensor(_fetched([entry.learning_rate for entry in queued]))
        losses = _fetched([entry.loss for entry in queued])
        if self._curves is None:
            has_trust_ratios = bool(self._optimizer.lamb_groups)
            self._curves = Curves(events, self._layer_steps, has_trust_ratios)
        self._curves.write(steps, [entry.wall_time for entry in queued], {"train/lr": learning_rates}, reports)
        for entry, loss in zip(queued, losses, strict=True):
            if loss is not None:
                events.add_summary(entry.step, dashboard.scalars({"train/loss": loss}), entry.wall_time)
        self._overview.add(steps, reports, losses, [_as_texts(entry.ids) for entry in queued])

    def _write_everything(self) -> None:
        self.flush()
        if self._events is not None:
            self._overview.write(self._events)

    def close(self) -> None:
        try:
            self._write_everything()
        finally:
            if self._events is not None:
                self._events.close()

    def state_dict(self) -> dict[str, Any]:
        self.flush()  # a checkpoint must not be ahead of the curves
        return {"format": _FORMAT, "layers": list(self._overview.layers), "overview": self._overview.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise UserError("this state of a ReportWriter was saved by a newer version of asr: upgrade it")
        if len(state["layers"]) != len(self._overview.layers):
            raise UserError(
                f"this state of a ReportWriter has {len(state['layers'])} layers, and the optimizer has "
                f"{len(self._overview.layers)}. Add all parameter groups before you make the writer."
            )
        self._overview.load_state_dict(state["overview"])


def _fetched(numbers: Sequence[Number | None]) -> list[Any]:
    """Return the list with each tensor as a Python number. That takes one copy for each device."""
    places_by_device = defaultdict(list)
    for place, number in enumerate(numbers):
        if isinstance(number, Tensor):
            places_by_device[number.device].append(place)
    result: list[Any] = list(numbers)
    for places in places_by_device.values():
        for place, value in zip(places, torch.stack([result[place] for place in places]).tolist(), strict=True):
            result[place] = value
    return result


def _as_texts(ids: Tensor | list[str]) -> list[str]:
    return list(map(str, ids.flatten().tolist())) if isinstance(ids, Tensor) else ids
