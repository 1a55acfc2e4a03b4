"""A whole sweep, from its command line to its closing table."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from asr.devices import choose_device
from asr.errors import UserError, some
from asr.files import read_json
from asr.progress import note
from asr.runs.claim import reserve
from asr.settings import Settings
from asr.stages import STAGES
from asr.stages import _number as stage_number
from asr.studies.text_tables import Table, as_text
from asr.sweep.grid import key_of, plan
from asr.sweep.jobs import Outcome, attempt, earlier_outcome, folder_of
from asr.sweep.launcher import Launcher

_FOR_LAUNCHER = ("hydra/launcher", "hydra.launcher.", "hydra.job.name", "hydra.job.env_set.")


def sweep(recipe: str, overrides: Sequence[str], config_dirs: Sequence[str], first: str, last: str, show: bool) -> int:
    """Returns the exit status."""
    if stage_number(first) > stage_number(last):
        raise UserError(f"--stage {first} comes after --stop-stage {last}, so nothing would run")
    runs = plan(recipe, _for_runs(overrides), config_dirs)
    root = Path(os.path.commonpath([folder_of(settings).path.parent for settings in runs]))
    launcher = Launcher([word for word in overrides if key_of(word).startswith(_FOR_LAUNCHER)], config_dirs, root)
    in_turn = launcher.is_basic()
    if show:
        print(yaml.safe_dump_all([run.values for run in runs], sort_keys=False, allow_unicode=True), end="")
        return 0
    if (root / "run.json").exists():
        raise UserError(f"{root} is one run's folder, and a sweep puts its runs under exp_dir. Set another exp_dir.")
    rescoring = stage_number(first) == STAGES.index("score")
    outcomes = [None if rescoring else earlier_outcome(settings) for settings in runs]
    pending = [number for number, outcome in enumerate(outcomes) if outcome is None]
    note(f"{len(runs)} run(s) under {root}: {len(pending)} to do, {len(runs) - len(pending)} ended earlier")
    for device in {runs[number].device for number in pending if in_turn}:
        choose_device(device)
    for number in pending:
        reserve(folder_of(runs[number]), runs[number])
    if in_turn:
        for number in pending:
            note(f"==== run {number + 1} of {len(runs)}: {runs[number].exp_dir}")
            with contextlib.redirect_stdout(sys.stderr):  # the closing table is the result
                outcomes[number] = attempt(runs[number], first, last)
    elif pending:
        for number, outcome in zip(pending, launcher.launch([runs[n] for n in pending], first, last), strict=True):
            outcomes[number] = outcome
    return _close(runs, [outcome for outcome in outcomes if outcome], root)


def _for_runs(overrides: Sequence[str]) -> list[str]:
    words = []
    for word in overrides:
        key = key_of(word)
        if key == "hydra.sweep.dir":
            words.append(f"exp_dir={word.partition('=')[2]}")
        elif key == "hydra.searchpath" or not key.startswith(("hydra.", "hydra/")):
            words.append(word)
        elif not key.startswith(_FOR_LAUNCHER):
            raise UserError(f"{key} is not used. A sweep takes hydra/launcher and hydra.launcher.*, and exp_dir.")
    return words


def _close(runs: Sequence[Settings], outcomes: Sequence[Outcome], root: Path) -> int:
    if len(set(outcomes)) == 1 and outcomes[0].status == "refused":
        raise UserError(outcomes[0].message)
    rows, failures = [], dict[str, list[str]]()
    for settings, outcome in zip(runs, outcomes, strict=True):
        folder = folder_of(settings)
        results = read_json(folder.results) if outcome.is_good and folder.results.exists() else {}
        rates = [f"{results[name]['wer']:.2f}" if name in results else "" for name in ("dev", "test")]
        rows.append([str(folder.path), outcome.status, *rates])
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
    if any(row[2] for row in rows):
        note(f"compare them with: asr compare {shlex.quote(str(root))} --out report")
    return 1 if failures else 0
