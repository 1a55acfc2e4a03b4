"""Reads what became of a run: its settings, whether it finished, and its errors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asr.errors import UserError
from asr.runs import RunFolder
from asr.runs.migrations import upgrade_decoding
from asr.settings import flatten
from asr.settings.sections import FIXED_SECTIONS, section_fields
from asr.studies.curves import SAMPLES, SECONDS, read_curves
from asr.studies.scored_sets import References, ScoredSet

SETS = ("dev", "test")
# An older run did not record that it diverged. It did if it ended by skipping this many steps in a row.
_SKIPPED_STEPS_AT_DIVERGENCE = 50


@dataclass(eq=False)
class Run:
    """One run of a study, or one file of hypotheses."""

    path: Path
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    info: dict[str, Any] = field(default_factory=dict)  # see `RunFolder.read_info`
    sets: dict[str, ScoredSet] = field(default_factory=dict)
    status: str = "finished"  # or diverged, unfinished, unreadable, duplicate
    reason: str = ""  # for a status other than finished
    name: str = ""  # what its label is made from; by default the name of its folder

    def __post_init__(self) -> None:
        self.name = self.name or self.path.name

    @property
    def seed(self) -> Any:
        return self.settings.get("seed")

    @property
    def learning_rate(self) -> float | None:
        value = self.settings.get("optim.lr")
        return float(value) if isinstance(value, int | float) else None


def read_run(path: Path, references: References | None = None, names: Sequence[str] = SETS) -> Run:
    """Read the run in `path`, and score its transcripts of the sets `names` if `references` is given.

    A run that cannot be read gets the status "unreadable", so that the other runs can still be compared.
    """
    run = Run(path)
    folder = RunFolder(path)
    try:
        run.settings = flat_settings(folder.read_values())
        run.info = folder.read_info()
        if folder.results.exists():
            _read_results(run, folder, references, names)
        else:
            _explain_missing_results(run, folder)
    except (UserError, OSError) as error:
        return Run(path, run.settings, run.info, status="unreadable", reason=str(error))
    # A short run can reach its last step before the trainer gives up on it.
    tally = run.info.get("bounds")
    if isinstance(tally, dict) and tally.get("skipped", 0) > tally.get("steps", 0) / 2:
        run.status = "diverged"
        run.reason = f"the gradients of {tally['skipped']} of its {tally.get('steps')} steps were not finite"
    return run


def hashable(value: Any) -> Any:
    """Return a form of a setting's value that can be hashed and that equals itself, which NaN does not."""
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    if value is None or (isinstance(value, str | int | float) and value == value):
        return value
    return str(value)


def flat_settings(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a run's stored settings by dotted key, with the defaults of the keys that were added after it was stored.

    No class that the settings name is imported, since the run may be someone else's. So only the sections of fixed
    classes get defaults here. Keys that are added to the other classes are in `ADDED_KEYS`.
    """
    tree = dict(tree)
    if "model" in tree:  # otherwise `asr run` did not write it, and our defaults say nothing about the run
        for name in FIXED_SECTIONS:
            stored = tree.get(name) or {}
            if isinstance(stored, dict) and "_target_" not in stored:
                tree[name] = {key: each.default for key, each in section_fields(name).items()} | stored
    return _flat(tree)


def _flat(tree: dict[str, Any]) -> dict[str, Any]:
    return {key: hashable(value) for key, value in flatten(tree).items()}


def _read_results(run: Run, folder: RunFolder, references: References | None, names: Sequence[str]) -> None:
    results = folder.read_results()
    if "decode" in results:
        results = upgrade_decoding(results)
    # The stored settings are those of the last command, which may have stopped before it decoded.
    decoded_with = _flat({name: results[name] for name in ("decode", "lm") if name in results})
    run.settings |= {key: value for key, value in decoded_with.items() if key in run.settings}
    scored = [name for name in names if name in results]
    if not scored:
        raise UserError(f"{folder.results} has no {' or '.join(names)}. Run with --stage score.")
    for name in scored:
        files = folder.scored_files(results, name)
        if references:
            run.sets[name] = references.score(files.references, files.hypotheses, files.speakers)


def _explain_missing_results(run: Run, folder: RunFolder) -> None:
    """Set the status and reason of a run that has no results, and find out how far it got."""
    curves = read_curves(run.path, ["train/skipped"])
    step = 0
    if curves:
        step = int(curves[SAMPLES].steps[-1])
        so_far = {"samples": int(curves[SAMPLES].values[-1]), "train_seconds": float(curves[SECONDS].values[-1])}
        run.info = so_far | run.info
    skipped = curves["train/skipped"].values[-_SKIPPED_STEPS_AT_DIVERGENCE:].sum() if "train/skipped" in curves else 0
    if folder.divergence() or skipped == _SKIPPED_STEPS_AT_DIVERGENCE:
        run.status = "diverged"
        run.reason = f"its loss or gradients were no longer finite; it stopped at step {step}"
        return
    run.status = "unfinished"
    if folder.model.exists():
        run.reason = "trained, but not scored"
    else:
        run.reason = f"at step {step}" if step else "no step taken"
