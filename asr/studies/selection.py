"""Chooses the set that a comparison is about, and reads the runs and the results of `asr eval` that have it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from asr.errors import UserError, some, suggestion
from asr.progress import bar
from asr.runs import find_runs
from asr.runs.evaluated import EvaluationFolder
from asr.runs.migrations import upgrade_config
from asr.studies.groups import System, sort_into_systems
from asr.studies.places import unify_places
from asr.studies.runs import SETS, Run, flat_settings, read_run
from asr.studies.scored_sets import References


class Selection(NamedTuple):
    """The systems to compare. Their runs hold the set called `set_name` as "test", unless it is "dev"."""

    systems: list[System]
    set_name: str
    warnings: list[str]


def select(folders: Sequence[Path], wanted_set: str | None, references: References) -> Selection:
    """Read what lies at or under `folders`, for a comparison on `wanted_set` or on the most suitable set."""
    found = find_runs(folders)
    evaluated = [path for path in found if EvaluationFolder(path).exists()]
    trained = [path for path in found if path not in evaluated]
    if wanted_set is None or wanted_set in SETS:
        evaluated = [path for path in evaluated if not _is_found_only_inside(path, trained, folders)]
    sets_of = {path: _scored_sets(path) for path in evaluated}
    counts = Counter(name for names in sets_of.values() for name in names)
    known = list(dict.fromkeys([*(SETS if trained else ()), *counts]))
    name = wanted_set or ("test" if trained else _most_suitable(counts))
    if wanted_set and wanted_set not in known:
        raise UserError(f"--set {name}: no folder has that set.{suggestion(name, known)} They have {some(known, 20)}.")
    never_evaluated = []
    if name not in SETS:
        never_evaluated = _without_evaluation(trained, evaluated)
        trained = []

    roles = {"dev": "dev"} if name == "dev" else {"dev": "dev", "test": name}
    # A folder whose sets are unknown stays, so that the report lists it with what is wrong.
    lacking = [path for path, names in sets_of.items() if names and name not in names]
    kept = [path for path in found if path in trained or (path in evaluated and path not in lacking)]
    runs = [
        read_run(path, references, list(roles)) if path in trained else _read_evaluation(path, references, roles)
        for path in bar("reading", len(kept), "run", iterable=kept, delay=2)
    ]
    if runs and all(run.status == "unreadable" for run in runs):
        raise UserError(runs[0].reason)
    _name_evaluations([run for run in runs if run.path in evaluated and run.status != "unreadable"], bool(trained))
    unify_places(runs)
    warnings = []
    left_out = never_evaluated + lacking
    if left_out:
        warnings.append(f"These were not scored on {name}, and are left out: {some(left_out)}.")
    other_sets = [each for each in counts if each not in roles.values()]
    if other_sets and not wanted_set:
        warnings.append(f"This compares on {name} alone. For {some(other_sets)}, add --set NAME.")
    return Selection(sort_into_systems(runs), name, warnings)


def _is_found_only_inside(evaluation: Path, trained: Sequence[Path], given: Sequence[Path]) -> bool:
    """Return whether an evaluation lies in a run's folder, and was not asked for by a path that leads into that."""
    real = evaluation.resolve()
    for run in map(Path.resolve, trained):
        if real.is_relative_to(run):
            inner = [path for path in map(Path.resolve, given) if path != run and path.is_relative_to(run)]
            return not any(real.is_relative_to(path) for path in inner)
    return False


def _without_evaluation(trained: Sequence[Path], evaluated: Sequence[Path]) -> list[Path]:
    """Return the runs that no evaluation is of. One in a run's folder counts even if that folder has been moved."""
    covered = {parent for path in evaluated for parent in path.resolve().parents}
    for path in evaluated:
        with suppress(UserError, OSError):
            covered.add(Path(str(EvaluationFolder(path).read_record().get("run"))))
    return [path for path in trained if path.resolve() not in covered]


def _scored_sets(evaluation: Path) -> list[str]:
    with suppress(UserError, OSError):
        return list(EvaluationFolder(evaluation).read_entries())
    return []


def _most_suitable(counts: Counter[str]) -> str:
    """Return the set that most evaluations have. Among those, test comes first and dev last."""
    return max(counts, key=lambda name: (counts[name], name == "test", name != "dev"), default="test")


def _read_evaluation(path: Path, references: References, roles: dict[str, str]) -> Run:
    """Read one decoding of `asr eval` as a run. `roles` names the sets that serve as its "dev" and its "test"."""
    folder = EvaluationFolder(path)
    try:
        record = folder.read_record()
        scored = folder.read_entries()
        run = Run(path, flat_settings(upgrade_config(record["settings"])), record["info"])
        for role, set_name in roles.items():
            if set_name in scored:
                # A model of synthetic speech may have been scored on real speech. The last role is the compared set.
                run.info["synthetic"] = record["sets"].get(set_name, {}).get("synthetic", False)
                decoded = folder.decoded(set_name)
                run.sets[role] = references.score(decoded.references, decoded.hypotheses, decoded.speakers)
    except (UserError, OSError) as error:
        return Run(path, status="unreadable", reason=str(error))
    if not run.sets:
        run.status = "unfinished"
        run.reason = "no set has been scored"
    return run


def _name_evaluations(evaluations: Sequence[Run], has_other_runs: bool) -> None:
    """Name each evaluation by its decoding and, unless all are of one run, by that run's folder too."""
    records = [EvaluationFolder(each.path).read_record() for each in evaluations]
    is_one_run = len({str(record.get("run")) for record in records}) == 1 and not has_other_runs
    for evaluation, record in zip(evaluations, records, strict=True):
        names = [str(record.get("label"))]
        if not is_one_run:
            names.insert(0, Path(str(record.get("run"))).name)
        evaluation.name = ",".join(name for name in names if name != "default") or "default"
