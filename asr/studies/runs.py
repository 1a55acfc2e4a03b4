"""Finding runs, and reading what became of each."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from asr.errors import UserError
from asr.files import check_format, read_json
from asr.settings import Settings, flatten
from asr.stages.run_folder import FORMAT
from asr.studies.curves import SAMPLES, SECONDS, read_curves
from asr.studies.scored_sets import References, ScoredSet

SETS = ("dev", "test")
_SKIPPED_AT_THE_END = 50  # steps; where run.json does not say that a run diverged, these do


@dataclass(eq=False)
class Run:
    path: Path
    settings: dict[str, Any] = field(default_factory=dict)  # flat
    info: dict[str, Any] = field(default_factory=dict)  # run.json
    sets: dict[str, ScoredSet] = field(default_factory=dict)
    status: str = "finished"  # or diverged, unfinished, unreadable, duplicate
    reason: str = ""

    @property
    def seed(self) -> Any:
        return self.settings.get("seed")

    @property
    def learning_rate(self) -> float | None:
        rate = self.settings.get("optim.lr")
        return float(rate) if isinstance(rate, int | float) else None


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """The run folders at or under `folders`, each once, whatever links lead to it."""
    seen: set[Path] = set()
    found: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Give run folders, or folders above them.")
        known = folder.resolve() in seen
        under = list(_walk(folder, seen))
        if not under and not known and not any(run.resolve().is_relative_to(folder.resolve()) for run in found):
            raise UserError(
                f"there is no run under {folder}: a run's folder holds config.yaml, run.json or results.json"
            )
        found += under
    return found


def _walk(top: Path, seen: set[Path]) -> Iterator[Path]:
    for parent, folders, files in os.walk(top, followlinks=True):
        path, fresh = Path(parent), Path(parent).resolve() not in seen
        seen.add(path.resolve())
        is_run = "run.json" in files or "results.json" in files or ("config.yaml" in files and _is_config(path))
        if fresh and is_run:
            yield path
        own = ("checkpoints", "decode", "lang", "tensorboard") if is_run else ()
        folders[:] = sorted(name for name in folders if fresh and name not in own and not name.startswith("."))


def _is_config(folder: Path) -> bool:
    """Many programs have a config.yaml."""
    return b"recipe:" in (folder / "config.yaml").read_bytes()


def read_run(path: Path, references: References | None = None) -> Run:
    """A run that cannot be read says so in its status. Without `references`, its transcripts are not scored."""
    run = Run(path)
    try:
        run.settings = _settings(path / "config.yaml")
        run.info = _mapping(path / "run.json")
        if (path / "results.json").exists():
            _read_results(run, references)
        else:
            _explain_missing_results(run)
        if isinstance(tally := run.info.get("bounds"), dict) and 2 * tally.get("skipped", 0) > tally.get("steps", 0):
            # A short run can reach its last step before it is found hopeless.
            run.status = "diverged"
            run.reason = f"the gradients of {tally['skipped']} of its {tally.get('steps')} steps were not finite"
    except (UserError, OSError) as error:
        run.status, run.reason, run.sets = "unreadable", str(error), {}
    return run


def _mapping(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path) if path.exists() else {}, dict):
        raise UserError(f"{path} must hold a JSON object. Restore it.")
    check_format(path, content.get("format", FORMAT), FORMAT)
    return content


def _settings(path: Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(path.read_bytes()) if path.exists() else None
    except yaml.YAMLError as error:
        raise UserError(f"{path} cannot be read ({' '.join(str(error).split())}). Restore it.") from None
    if not isinstance(tree := tree or {}, dict):
        raise UserError(f"{path} must hold keys and values. Restore it.")
    with contextlib.suppress(UserError):  # so that a key added since the run counts as having had its default
        tree = Settings.parse(tree).values
    return _flat(tree)


def _flat(tree: dict[str, Any]) -> dict[str, Any]:
    return {key: hashable(value) for key, value in flatten(tree).items()}


def hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    return value if value is None or (isinstance(value, str | int | float) and value == value) else str(value)


def _read_results(run: Run, references: References | None) -> None:
    path = run.path / "results.json"
    results = _mapping(path)
    # config.yaml is that of the last call, which may have ended before it decoded.
    decoded_with = _flat({name: results[name] for name in ("decode", "lm") if name in results})
    run.settings |= {key: value for key, value in decoded_with.items() if key in run.settings}
    if not (names := [name for name in SETS if name in results]):
        raise UserError(f"{path} has neither dev nor test. Run with --stage score.")
    for name in names:
        entry = results[name]
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("hyp", "ref")):
            raise UserError(f"{path}: {name} must name its files hyp and ref. Run with --stage score.")
        if references:
            hyp = run.path / entry["hyp"]
            speakers = hyp.with_name("utt2spk")
            run.sets[name] = references.score(run.path / entry["ref"], hyp, speakers if speakers.exists() else None)


def _explain_missing_results(run: Run) -> None:
    curves = read_curves(run.path, ["train/skipped"])
    step = int(curves[SAMPLES].steps[-1]) if curves else 0
    if curves:
        so_far = {"samples": int(curves[SAMPLES].values[-1]), "train_seconds": float(curves[SECONDS].values[-1])}
        run.info = so_far | run.info
    skipped = curves["train/skipped"].values[-_SKIPPED_AT_THE_END:].sum() if "train/skipped" in curves else 0
    failure = run.info.get("failure")
    if (isinstance(failure, dict) and failure.get("kind") == "diverged") or skipped == _SKIPPED_AT_THE_END:
        run.status, run.reason = "diverged", f"its figures were no longer finite; it stopped at step {step}"
    elif (run.path / "checkpoints/final.pt").exists():
        run.status, run.reason = "unfinished", "trained, but not scored"
    else:
        run.status, run.reason = "unfinished", f"at step {step}" if step else "no step taken"
