"""Does the runs of a sweep that have not ended yet: one by one in this process, or through a launcher."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.core.utils import env_override

from asr.config.sweep_config import SweepConfig
from asr.devices import choose_device
from asr.errors import UserError
from asr.progress import note
from asr.runs import RunFolder
from asr.runs.claim import reserve
from asr.settings import Settings
from asr.stages import STAGES, stage_numbers
from asr.sweep.jobs import Outcome, attempt, earlier_outcome
from asr.sweep.launcher import launch
from asr.sweep.messages import SharedMessages


class Batches:
    """Takes the runs of a sweep in batches. A grid is one batch, and a sweeper plugin sends one after another.

    Args:
        shared: Hydra's settings, which choose the launcher.
        root: The folder above the runs.
        first: The first stage of each run.
        last: The last stage of each run.
    """

    def __init__(self, shared: SweepConfig, root: Path, first: str, last: str) -> None:
        if RunFolder(root).info.exists():
            raise UserError(
                f"{root} is one run's folder, and a sweep puts its runs under exp_dir. Set another exp_dir. "
                "To decode that run with several settings, use asr eval -m."
            )
        self.root = root
        self._shared = shared
        self._first = first
        self._last = last
        self._messages = SharedMessages()
        self._has_told_of_shared_messages = False

    def do(self, runs: Sequence[Settings]) -> list[Outcome]:
        """Do those of the runs that are still to do, and return how each of the runs ended."""
        only_scores = stage_numbers(self._first, self._last)[0] == STAGES.index("score")
        outcomes = [None if only_scores else earlier_outcome(settings) for settings in runs]
        pending = [number for number, outcome in enumerate(outcomes) if outcome is None]
        note(f"{len(runs)} run(s) under {self.root}: {len(pending)} to do, {len(runs) - len(pending)} ended earlier")
        if self._shared.has_basic_launcher:
            for device in {runs[number].device for number in pending}:
                choose_device(device)  # a missing GPU is refused once, and not by every run
        for number in pending:
            reserve(RunFolder.of(runs[number]), runs[number])
        if self._shared.has_basic_launcher:
            for number in pending:
                note(f"==== run {number + 1} of {len(runs)}: {runs[number].exp_dir}")
                outcomes[number] = self._do_here(runs[number])
        elif pending:
            launched = launch(self._shared, self.root, [runs[number] for number in pending], self._first, self._last)
            for number, outcome in zip(pending, launched, strict=True):
                outcomes[number] = outcome
        return [outcome for outcome in outcomes if outcome]

    def _do_here(self, settings: Settings) -> Outcome:
        if self._messages.has_some and not self._has_told_of_shared_messages:
            note("messages that every earlier run gave are not repeated; each run's train.log has them all")
            self._has_told_of_shared_messages = True
        with (
            contextlib.redirect_stdout(sys.stderr),  # the closing table is the result
            env_override(self._shared.mapping("hydra.job.env_set")),
        ):
            return attempt(settings, self._first, self._last, self._messages)
