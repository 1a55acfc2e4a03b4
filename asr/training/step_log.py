"""Logs every step's figures. They wait on the device, are fetched many steps at a time, and keep their own steps."""

import time
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from asr.optim import StepReport
from asr.parallel.ranks import Ranks
from asr.training.events import EventFile, ScalarTemplate
from asr.training.settings import LogSettings

__all__ = ["Fetched", "LogSettings", "StepLog"]


class _Entry(NamedTuple):
    step: int
    wall_time: float
    known: dict[str, float]
    measured: dict[str, Tensor]
    report: StepReport
    ids: list[str]
    unalignable: Tensor


class Fetched(NamedTuple):
    """The figures of several steps, on the host. Each tensor has a row for each step."""

    steps: list[int]
    measured: dict[str, Tensor]  # by tag, summed over the ranks
    reports: StepReport
    unalignable: list[str]  # the ids of the utterances that a loss left out


class StepLog:
    """A queue of steps whose figures have not been written yet.

    Args:
        events: The file to write to.
        settings: The `log` section.
        trust_ratios: Whether to log LAMB's trust ratio of each tensor.
        ranks: The ranks whose losses are summed.
    """

    def __init__(
        self, events: EventFile, settings: LogSettings, trust_ratios: bool, ranks: Ranks | None = None
    ) -> None:
        self._events = events
        self._settings = settings
        self._trust_ratios = trust_ratios
        self._ranks = ranks or Ranks()
        self._queue: list[_Entry] = []
        self._templates: tuple[ScalarTemplate, ScalarTemplate] | None = None  # without and with the layers' tags

    def __len__(self) -> int:
        return len(self._queue)

    def add(
        self,
        step: int,
        known: dict[str, float],
        measured: dict[str, Tensor],
        report: StepReport,
        ids: list[str],
        unalignable: Tensor,
    ) -> None:
        """Queue a step, without waiting for the device.

        `known` holds numbers that the host has, and `measured` this rank's parts of sums, on the device. Both are keyed
        by tag. `unalignable` says for each of this rank's `ids` whether a loss left it out.
        """
        self._queue.append(_Entry(step, time.time(), known, measured, report, ids, unalignable))

    def flush(self) -> Fetched:
        """Fetch the queued steps from the device, write them, and return them. All ranks must call this together."""
        queue = self._queue
        self._queue = []
        fetched = self._summed_over_ranks(_fetch(queue))
        self._write(queue, fetched)
        return fetched

    def _summed_over_ranks(self, own: Fetched) -> Fetched:
        own_table = torch.stack(list(own.measured.values())).numpy()
        tables, id_lists = zip(*self._ranks.gather((own_table, own.unalignable)), strict=True)
        measured = dict(zip(own.measured, torch.as_tensor(sum(tables)), strict=True))
        return own._replace(measured=measured, unalignable=[name for ids in id_lists for name in ids])

    def _write(self, queue: list[_Entry], fetched: Fetched) -> None:
        known = {tag: torch.tensor([float(entry.known[tag]) for entry in queue]) for tag in queue[0].known}
        whole_model = known | fetched.measured | _whole_model(fetched.reports)
        by_layer = _by_layer(fetched.reports, self._trust_ratios)
        if self._templates is None:
            layer_tags = [f"{prefix}/{name}" for prefix, (names, _) in by_layer.items() for name in names]
            self._templates = ScalarTemplate([*whole_model]), ScalarTemplate([*whole_model, *layer_tags])
        without_layers, with_layers = self._templates
        rows = torch.column_stack([*whole_model.values(), *(values for _, values in by_layer.values())]).numpy()
        for entry, row in zip(queue, rows, strict=True):
            if (entry.step - 1) % self._settings.layer_steps == 0:
                self._events.add_scalars(entry.step, entry.wall_time, with_layers, row)
            else:
                self._events.add_scalars(entry.step, entry.wall_time, without_layers, row[: len(whole_model)])
        self._events.flush()


def _fetch(queue: list[_Entry]) -> Fetched:
    """Bring this rank's figures to the host, in two copies."""
    tags = list(queue[0].measured)
    losses = torch.stack([value for entry in queue for value in entry.measured.values()]).view(len(queue), -1)
    report_values = torch.stack([entry.report.values for entry in queue])
    table = torch.cat([losses, report_values], 1).float().cpu()
    left_out = torch.cat([entry.unalignable for entry in queue]).cpu()

    measured = dict(zip(tags, table[:, : len(tags)].unbind(1), strict=True))
    left_out_by_step = left_out.split([len(entry.ids) for entry in queue])
    measured["train/unalignable"] = torch.stack([flags.sum() for flags in left_out_by_step]).float()
    ids = [name for entry in queue for name in entry.ids]
    return Fetched(
        steps=[entry.step for entry in queue],
        measured=measured,
        reports=replace(queue[0].report, values=table[:, len(tags) :]),
        unalignable=list(compress(ids, left_out.tolist())),
    )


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
