"""Runs a whole sweep, from its command line to its closing table."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from asr.devices import choose_device
from asr.errors import UserError, some
from asr.progress import note
from asr.runs import RunFolder
from asr.runs.claim import reserve
from asr.settings import Settings
from asr.settings.overrides import key_of
from asr.stages import STAGES, stage_numbers
from asr.studies.text_tables import Table, as_text
from asr.sweep.grid import plan
from asr.sweep.jobs import Outcome, attempt, earlier_outcome
from asr.sweep.launcher import Launcher

_LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher.", "hydra.job.name", "hydra.job.env_set.")


def sweep(recipe: str, overrides: Sequence[str], config_dirs: Sequence[str], first: str, last: str, show: bool) -> int:
    """Do every run that has not ended yet, print a table of all, and return the exit status.

    With `show`, only print the settings of each run.
    """
    only_scores = stage_numbers(first, last)[0] == STAGES.index("score")
    runs = plan(recipe, _overrides_of_runs(overrides), config_dirs)
    root = Path(os.path.commonpath([RunFolder.of(settings).path.parent for settings in runs]))
    launcher = Launcher([word for word in overrides if key_of(word).startswith(_LAUNCHER_KEYS)], config_dirs, root)
    one_by_one = launcher.is_basic()
    if show:
        print(yaml.safe_dump_all([run.values for run in runs], sort_keys=False, allow_unicode=True), end="")
        return 0
    if RunFolder(root).info.exists():
        raise UserError(f"{root} is one run's folder, and a sweep puts its runs under exp_dir. Set another exp_dir.")
    outcomes = [None if only_scores else earlier_outcome(settings) for settings in runs]
    pending = [number for number, outcome in enumerate(outcomes) if outcome is None]
    note(f"{len(runs)} run(s) under {root}: {len(pending)} to do, {len(runs) - len(pending)} ended earlier")
    if one_by_one:
        for device in {runs[number].device for number in pending}:
            choose_device(device)  # a missing GPU is refused once, and not by every run
    for number in pending:
        reserve(RunFolder.of(runs[number]), runs[number])
    if one_by_one:
        for number in pending:
            note(f"==== run {number + 1} of {len(runs)}: {runs[number].exp_dir}")
            with contextlib.redirect_stdout(sys.stderr):  # the closing table is the result
                outcomes[number] = attempt(runs[number], first, last)
    elif pending:
        launched = launcher.launch([runs[number] for number in pending], first, last)
        for number, outcome in zip(pending, launched, strict=True):
            outcomes[number] = outcome
    return _report(runs, [outcome for outcome in outcomes if outcome], root)


def _overrides_of_runs(overrides: Sequence[str]) -> list[str]:
    """Return the overrides that are not for Hydra's launcher."""
    words = []
    for word in overrides:
        key = key_of(word)
        if key == "hydra.sweep.dir":
            words.append(f"exp_dir={word.partition('=')[2]}")
        elif key == "hydra.searchpath" or not key.startswith(("hydra.", "hydra/")):
            words.append(word)
        elif not key.startswith(_LAUNCHER_KEYS):
            raise UserError(f"{key} is not used. A sweep takes hydra/launcher and hydra.launcher.*, and exp_dir.")
    return words


def _report(runs: Sequence[Settings], outcomes: Sequence[Outcome], root: Path) -> int:
    """Print the closing table and the failures, and return the exit status."""
    if len(set(outcomes)) == 1 and outcomes[0].status == "refused":
        raise UserError(outcomes[0].message)
    rows = []
    failures: dict[str, list[str]] = {}  # the names of the runs that ended with each message
    any_is_scored = False
    for settings, outcome in zip(runs, outcomes, strict=True):
        folder = RunFolder.of(settings)
        results = folder.read_results() if outcome.is_good else {}
        any_is_scored |= "dev" in results
        error_rates = [f"{results[name]['wer']:.2f}" if name in results else "" for name in ("dev", "test")]
        rows.append([str(folder.path), outcome.status, *error_rates])
        if not outcome.is_good:
            failures.setdefault(outcome.message, []).append(folder.path.name)
    print(as_text(Table(["Run", "Status", "Dev WER", "Test WER"], rows, text_columns=2)))
    for message, names in failures.items():
        note(f"{some(names, 3)}: {message}")
    if failures:
        count = sum(map(len, failures.values()))
        note(f"{count} of {len(runs)} runs did not finish. The same command tries again.")
    if any(outcome.status == "diverged" for outcome in outcomes):
        note("A run that diverged is tried again only once its folder is removed.")
    if any_is_scored:
        note(f"compare them with: asr compare {shlex.quote(str(root))} --out report")
    return 1 if failures else 0
