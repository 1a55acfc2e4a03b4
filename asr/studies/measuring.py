"""Measures how many samples runs needed to reach a target WER, and makes a convergence record of that."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from asr.errors import UserError, some
from asr.progress import warn
from asr.runs import RunFolder, find_runs
from asr.runs.evaluated import EvaluationFolder
from asr.settings import affects_training
from asr.studies.curves import SAMPLES, Curve, read_curves
from asr.studies.groups import Group, sort_into_systems
from asr.studies.labels import format_setting, label_systems
from asr.studies.records import FEWEST_RUNS, Point, Record
from asr.studies.runs import Run, read_run

_CORPUS_KEYS = ("corpus._target_", "corpus.train", "corpus.dev")


def read_groups(folders: Sequence[Path]) -> list[Group]:
    """Read the runs at or under `folders`, as groups that differ only in their seed. Duplicates are left out."""
    runs = [read_run(path) for path in find_runs(folders) if not EvaluationFolder(path).exists()]
    if not runs:
        raise UserError(f"{some(folders)} holds results of `asr eval`, which have no curves. Give the runs' folders.")
    for run in runs:
        if run.status == "unreadable":
            raise UserError(run.reason)
        if "train.epochs" not in run.settings:
            raise UserError(f"{run.path} has no config.yaml from `asr run`. Restore it.")
        if run.status == "unfinished" and RunFolder(run.path).model.exists():
            run.status = "finished"  # only its training matters here
    systems = sort_into_systems(runs)
    label_systems(systems)
    groups = [group for system in systems for group in system.groups]
    for group in groups:
        for run in [run for run in group.runs if run.status == "duplicate"]:
            warn(f"{run.path} is left out: it has {run.reason}")
            group.runs.remove(run)
    return groups


def corpus_of(run: Run) -> dict[str, str]:
    """Return the settings that name a run's training and dev sets."""
    return {key: format_setting(run.settings[key]) for key in _CORPUS_KEYS if key in run.settings}


def measure(group: Group, target_wer: float) -> Point:
    """Make the convergence point of one group."""
    curves = [read_curves(run.path, ["dev/wer"]) for run in group.runs]
    samples = [_samples_to_target(run, own, target_wer) for run, own in zip(group.runs, curves, strict=True)]
    settings = group.runs[0].settings
    # Any run can tell the length of an epoch, but older ones only if they got as far as a validation.
    run, run_curves = max(zip(group.runs, curves, strict=True), key=lambda each: "dev/wer" in each[1])
    if not run_curves:
        raise UserError(f"{run.path} has no TensorBoard files, which hold its dev WER. Restore them.")
    per_epoch = _samples_per_epoch(run, run_curves)
    # Batches that are filled up to a duration vary in size, but every epoch has the same number of them.
    steps_per_epoch = float(np.interp(per_epoch, run_curves[SAMPLES].values, run_curves[SAMPLES].steps))
    batch = settings.get("train.global_batch")
    return Point(
        batch=batch or round(min(per_epoch, run_curves[SAMPLES].values[-1]) / steps_per_epoch, 2),
        batch_seconds=None if batch else settings.get("train.batch_seconds"),
        last_batch=settings.get("train.last_batch", "keep"),
        samples_per_epoch=per_epoch,
        validate_epochs=max(_validate_epochs(own, per_epoch) for own in curves),
        samples=samples,
        seeds=[run.seed for run in group.runs],
        settings={key: format_setting(value) for key, value in settings.items() if _is_recorded(key)},
    )


def _is_recorded(key: str) -> bool:
    return affects_training(key) and key not in ("seed", "train.stop_wer")


def _samples_to_target(run: Run, curves: dict[str, Curve], target_wer: float) -> float:
    """Count the samples up to the first validation that reached the target, or return infinity if none did."""
    if "dev/wer" in curves:
        wer = curves["dev/wer"]
        reached = wer.steps[wer.values <= np.float32(target_wer)]  # TensorBoard stores float32
        if reached.size:
            return round(float(curves[SAMPLES].at(reached[0])))
    elif run.status == "finished":
        raise UserError(f"{run.path} has no dev WER in its TensorBoard files. Restore them.")
    if run.status == "unfinished":
        raise UserError(f"{run.path} has neither reached a dev WER of {target_wer:g} nor ended. Let it finish.")
    stop = run.settings.get("train.stop_wer")
    if stop is not None and run.status == "finished" and curves["dev/wer"].values[-1] <= np.float32(stop):
        raise UserError(f"{run.path} had train.stop_wer={stop:g}, so it could not go on to {target_wer:g}")
    return math.inf


def _samples_per_epoch(run: Run, curves: dict[str, Curve]) -> int:
    if run.info.get("samples_per_epoch"):
        return int(run.info["samples_per_epoch"])
    # Older runs did not record it. Validations come after whole epochs, unless train.max_steps comes first.
    if "dev/wer" not in curves or curves["dev/wer"].steps[0] == run.settings.get("train.max_steps"):
        raise UserError(f"{run.path} does not record how many samples an epoch has. Train it again.")
    epochs = min(run.settings.get("train.validate_epochs", 1), run.settings["train.epochs"])
    return round(float(curves[SAMPLES].at(curves["dev/wer"].steps[0])) / epochs)


def _validate_epochs(curves: dict[str, Curve], samples_per_epoch: int) -> int:
    """Measure the epochs between validations from the curves, since the setting may have changed at a restart."""
    if "dev/wer" not in curves:
        return 1
    gaps = np.diff(curves[SAMPLES].at(curves["dev/wer"].steps), prepend=0)
    return max(1, round(gaps.max() / samples_per_epoch))


def make_record(groups: Sequence[Group], target_wer: float | None) -> Record:
    """Make a record with one point for each group. Without `target_wer`, the runs' train.stop_wer is the target."""
    runs = [run for group in groups for run in group.runs]
    if target_wer is None:
        targets = {run.settings.get("train.stop_wer") for run in runs}
        if len(targets) > 1 or None in targets:
            raise UserError("these runs share no train.stop_wer, so name the target with --target-wer")
        target_wer = float(runs[0].settings["train.stop_wer"])
    if any(corpus_of(run) != corpus_of(runs[0]) for run in runs):
        raise UserError("these runs have different training or dev sets. Make a record for each.")
    points: dict[float, Point] = {}
    for group in groups:
        if len(group.runs) < FEWEST_RUNS:
            raise UserError(f"a point needs {FEWEST_RUNS} seeds or more, and {group.label} has {len(group.runs)}")
        point = measure(group, target_wer)
        missed = [run.path for run, count in zip(group.runs, point.samples, strict=True) if count == math.inf]
        if missed:
            problem = f"{some(missed, 3)} never reached {target_wer:g}"
            if not point.can_be_recorded:
                raise UserError(f"{problem}. Train longer, or raise --target-wer.")
            warn(f"{problem}. It is recorded as a miss, and is the slowest run, which the mean drops.")
        if point.batch in points:
            raise UserError(
                f"a record has one point for a batch size, and {group.label} is a second setting at {point.batch:g}. "
                "Give the folders of only one of them."
            )
        points[point.batch] = point
        if len(set(point.reached)) == 1:
            warn(
                f"all runs of {group.label} needed the same number of samples, so any other number will fail the "
                "check. Validate more often."
            )
    ordered = [points[batch] for batch in sorted(points)]
    kept = next((point.samples_per_epoch for point in ordered if point.last_batch == "keep"), None)
    utterances = runs[0].info.get("train_utterances", kept)
    return Record(str(runs[0].settings.get("recipe")), target_wer, utterances, ordered, corpus_of(runs[0]))
