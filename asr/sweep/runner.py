"""Runs a whole sweep, from its command line to its closing table."""

import os
from collections.abc import Sequence
from pathlib import Path

from asr.config.hydra_keys import RUN_DIR, SWEEP_DIR, is_for_sweeps
from asr.config.sweep_config import SweepConfig
from asr.errors import UserError
from asr.runs import RunFolder, naming
from asr.settings import Settings
from asr.settings.overrides import key_of
from asr.stages import STAGES, stage_numbers
from asr.sweep.batches import Batches
from asr.sweep.grid import plan
from asr.sweep.search import search
from asr.sweep.table import report


def sweep(shared: SweepConfig, overrides: Sequence[str], config_dirs: Sequence[str], first: str, last: str) -> int:
    """Do every run that has not ended yet, print a table of all, and return the exit status."""
    is_scored = STAGES.index("score") in stage_numbers(first, last)
    if not shared.has_basic_sweeper:
        if not is_scored:
            raise UserError("a sweeper needs the error rate of each run, so leave out --stop-stage")
        named = _folder_above_runs(shared)
        words = _overrides_of_runs(shared, overrides, named)
        root = named or naming.recipe_folder(shared.command.recipe)
        return search(shared, words, config_dirs, Batches(shared, Path(root).expanduser(), first, last))
    runs = planned_runs(shared, overrides, config_dirs)
    root = Path(os.path.commonpath([RunFolder.of(settings).path.parent for settings in runs]))
    outcomes = Batches(shared, root, first, last).do(runs)
    report(list(zip(runs, outcomes, strict=True)), root)
    return 0 if all(outcome.is_good for outcome in outcomes) else 1


def planned_runs(shared: SweepConfig, overrides: Sequence[str], config_dirs: Sequence[str]) -> list[Settings]:
    """Return the settings of each run of a grid: that of the command line, and of hydra.sweeper.params."""
    if not shared.has_basic_sweeper:
        raise UserError("the sweeper chooses its runs as it goes, so they cannot be shown. --cfg hydra shows its keys.")
    params = [f"{key}={values}" for key, values in shared.mapping("hydra.sweeper.params").items()]
    root = (None if _types_sweep_dir(shared) else shared.folder_for_each_run()) or _folder_above_runs(shared)
    return plan(shared.command.recipe, [*params, *_overrides_of_runs(shared, overrides, root)], config_dirs)


def _overrides_of_runs(shared: SweepConfig, overrides: Sequence[str], root: str | None) -> list[str]:
    """Return the overrides that are not for Hydra's plugins, with `root` as `exp_dir`."""
    if shared.command.names_run_dir:
        raise UserError(f"{RUN_DIR} names the folder of a single run. For a sweep, set {SWEEP_DIR} or exp_dir.")
    words = [word for word in overrides if not is_for_sweeps(word)]
    if root:
        words = [*(word for word in words if key_of(word) != "exp_dir"), f"exp_dir={root}"]
    return [*words, f"{RUN_DIR}=null"]  # a file may set it for single runs


def _folder_above_runs(shared: SweepConfig) -> str | None:
    """Return the folder that the user has named. It is resolved once, so that ${now:...} is the same for all runs."""
    if _types_sweep_dir(shared):
        return shared.folder(SWEEP_DIR)
    return shared.folder("exp_dir") or shared.folder(SWEEP_DIR)


def _types_sweep_dir(shared: SweepConfig) -> bool:
    return any(folder.key == SWEEP_DIR for folder in shared.command.folders)
