"""Logs every step's figures. They wait on the device, are fetched many steps at a time, and keep their own steps."""

import time
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.board.events import EventFile
from asr.optim import StepReport
from asr.optim.logs.curves import Curves
from asr.parallel.ranks import Ranks
from asr.training.accumulation import Accumulated
from asr.training.settings import LogSettings
from asr.training.speed import Stopwatch, speed_by_tag

__all__ = ["Fetched", "LogSettings", "StepLog"]


class _Entry(NamedTuple):
    step: int
    wall_time: float
    known: dict[str, float]
    own: Accumulated
    divisor: int
    frames: int
    report: StepReport
    stopwatch: Stopwatch


class _RankPart(NamedTuple):
    """One rank's figures of several steps, in a form that is quick to send to the others."""

    sums: NDArray  # a row for each step, with the summed losses and the number of unalignable utterances
    speeds: NDArray
    ids: list[list[str]]
    unalignable: list[str]


class Fetched(NamedTuple):
    """The figures of several steps, on the host. Each tensor has a row for each step."""

    steps: list[int]
    measured: dict[str, Tensor]  # by tag, summed over the ranks
    loss_per_frame: Tensor  # whatever `optim.loss_per` says
    reports: StepReport
    ids: list[list[str]]  # of each step's utterances, on all ranks
    unalignable: list[str]  # the ids of the utterances that a loss left out

    @property
    def losses(self) -> list[float]:
        """The value of `train/loss` at each step."""
        return self.measured["train/loss"].tolist()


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
        self._curves = Curves(events, settings.layer_steps, trust_ratios)
        self._ranks = ranks or Ranks()
        self._queue: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._queue)

    def add(
        self,
        step: int,
        known: dict[str, float],
        own: Accumulated,
        divisor: int,
        frames: int,
        report: StepReport,
        stopwatch: Stopwatch,
    ) -> None:
        """Queue a step, without waiting for the device.

        `known` holds numbers that the host has, by tag, and `own` this rank's part of the step. The losses are logged
        divided by `divisor`. `frames` counts those of all ranks.
        """
        self._queue.append(_Entry(step, time.time(), known, own, divisor, frames, report, stopwatch))

    def flush(self) -> Fetched:
        """Fetch the queued steps from the device, write them, and return them. All ranks must call this together."""
        queue = self._queue
        self._queue = []
        own_part, reports = _fetch(queue)
        parts = self._ranks.gather(own_part)
        fetched = _of_all_ranks(queue, parts, reports)
        self._write(queue, fetched, speed_by_tag([part.speeds for part in parts]))
        return fetched

    def _write(self, queue: list[_Entry], fetched: Fetched, speeds: dict[str, Tensor]) -> None:
        known = {tag: torch.tensor([float(entry.known[tag]) for entry in queue]) for tag in queue[0].known}
        wall_times = [entry.wall_time for entry in queue]
        self._curves.write(fetched.steps, wall_times, known | fetched.measured | speeds, fetched.reports)


def _fetch(queue: list[_Entry]) -> tuple[_RankPart, StepReport]:
    """Bring this rank's figures to the host, in two copies."""
    losses = torch.stack([value for entry in queue for value in entry.own.losses.values()]).view(len(queue), -1)
    report_values = torch.stack([entry.report.values for entry in queue])
    table = torch.cat([losses, report_values], 1).float().cpu()
    left_out = torch.cat([flags for entry in queue for flags in entry.own.unalignable]).cpu()

    losses, report_values = table.tensor_split([losses.shape[1]], 1)
    ids = [entry.own.ids for entry in queue]
    left_out_counts = torch.stack([flags.sum() for flags in left_out.split(list(map(len, ids)))]).float()
    own_part = _RankPart(
        sums=torch.column_stack([losses, left_out_counts]).numpy(),
        # The copies have waited for the device, so it has finished these steps.
        speeds=np.array([entry.stopwatch.read(entry.own.audio_seconds) for entry in queue]),
        ids=ids,
        unalignable=list(compress(chain.from_iterable(ids), left_out.tolist())),
    )
    return own_part, replace(queue[0].report, values=report_values)


def _of_all_ranks(queue: list[_Entry], parts: list[_RankPart], reports: StepReport) -> Fetched:
    *loss_columns, left_out_counts = torch.as_tensor(sum(part.sums for part in parts)).unbind(1)
    losses = dict(zip(queue[0].own.losses, loss_columns, strict=True))
    divisors = torch.tensor([entry.divisor for entry in queue])
    frames = torch.tensor([entry.frames for entry in queue])
    return Fetched(
        steps=[entry.step for entry in queue],
        measured={tag: total / divisors for tag, total in losses.items()} | {"train/unalignable": left_out_counts},
        loss_per_frame=losses["train/loss"] / frames.clamp(min=1),
        reports=reports,
        ids=[[name for part in parts for name in part.ids[row]] for row in range(len(queue))],
        unalignable=[name for part in parts for name in part.unalignable],
    )
