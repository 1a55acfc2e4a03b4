"""Sorts runs into systems, and each system's runs into one group for each learning rate."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

from asr.studies.runs import SETS, Run, hashable
from asr.studies.scored_sets import Reference

_LEARNING_RATE = re.compile(r"optim(\.groups\.\w+)?\.lr")
# These settings do not change the result, so they tell runs apart only where one seed was run twice.
_INCIDENTAL = re.compile(
    r"device|log\..*|decode\.batch_seconds|train\.(workers|validate_epochs|checkpoint_steps|keep_checkpoints)"
    r"|train\.max_skipped_steps|loss\.k2_max_arcs|parallel\.timeout|corpus\.(root|url|\w*sha256)"
)
_IGNORED = ("seed", "exp_dir", "cache_dir", "lm.max_ngrams")
TIE = 1e-9  # mean error rates that are this close differ only by rounding

_Item = TypeVar("_Item")


@dataclass(eq=False)
class Group:
    """A group is the runs that differ only in their seed."""

    runs: list[Run]
    label: str = ""
    dev_error_rate: float | None = None  # as it counted in the choice of the system's learning rate

    @property
    def learning_rate(self) -> float | None:
        return self.runs[0].learning_rate

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def ended(self) -> list[Run]:
        return [run for run in self.runs if run.status in ("finished", "diverged")]

    @property
    def diverged(self) -> list[Run]:
        return [run for run in self.runs if run.status == "diverged"]

    def scored(self, name: str) -> list[Run]:
        """Return the finished runs that were scored on the set called `name`."""
        return [run for run in self.finished if name in run.sets]

    def reference(self, name: str) -> Reference | None:
        return next((run.sets[name].reference for run in self.scored(name)), None)


@dataclass(eq=False)
class System:
    """A system is the runs that differ only in their seed and learning rate."""

    settings: dict[str, Any]
    runs: list[Run]
    label: str = ""
    groups: list[Group] = field(default_factory=list)  # by rising learning rate
    chosen: Group | None = None  # None if there are several learning rates, and no dev set to choose by
    choice_seeds: list[Any] = field(default_factory=list)  # the seeds on which the choice was made
    tied: list[Group] = field(default_factory=list)  # the other groups that did as well on dev as the chosen one

    @property
    def edge(self) -> str | None:
        """This is "lowest" or "highest" if the chosen learning rate is at that end of the sweep, and else None."""
        if len(self.groups) < 2 or not self.chosen or not self.chosen.finished:
            return None
        if self.chosen is self.groups[0]:
            return "lowest"
        return "highest" if self.chosen is self.groups[-1] else None


def partition(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    """Collect the items that have the same key, in the order in which the keys first appear."""
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return dict(parts)


def sort_into_systems(runs: list[Run]) -> list[System]:
    """Sort runs by their settings. Runs with other training data or other references are also kept apart."""
    systems = [System(dict(key), members) for key, members in partition(runs, _identity).items()]
    facts: dict[str, Callable[[Run], Any]] = {"training_data": _training_data, "sound_data": _sound_data}
    facts |= {f"{name}_references": _reference_number(name) for name in SETS}
    for name, fact in facts.items():
        systems = [part for system in systems for part in _split(system, name, fact)]
    systems = [part for system in systems for part in _separate_repeats(system)]
    for system in systems:
        by_learning_rate = partition(system.runs, lambda run: run.learning_rate)
        groups = [Group(sorted(members, key=_seed_order)) for members in by_learning_rate.values()]
        system.groups = sorted(groups, key=lambda group: group.learning_rate or 0)
    return systems


def _seed_order(run: Run) -> int:
    return run.seed if isinstance(run.seed, int) else 0


def _identity(run: Run) -> frozenset[tuple[str, Any]]:
    """Return the settings that runs must share to belong to one system."""
    if not run.settings:  # nothing says that it is like any other run
        return frozenset({("folder", str(run.path))})
    identity = {}
    for key, value in run.settings.items():
        if key in _IGNORED or _INCIDENTAL.fullmatch(key):
            continue
        if not (_LEARNING_RATE.fullmatch(key) and run.learning_rate and isinstance(value, int | float)):
            identity[key] = value
        elif key != "optim.lr":  # a parameter group's learning rate is swept along with it, so their ratio counts
            identity[f"{key}_share"] = float(f"{value / run.learning_rate:.6g}")
    return frozenset(identity.items())


def _training_data(run: Run) -> Any:
    data = run.info.get("training_data")
    return hashable(data.get("train") if isinstance(data, dict) else data)


def _sound_data(run: Run) -> Any:
    return hashable(run.info.get("sound_data") or None)


def _reference_number(name: str) -> Callable[[Run], int | None]:
    return lambda run: run.sets[name].reference.number if name in run.sets else None


def code_version(run: Run) -> str | None:
    """Return a short hash of the source code that trained a run, if the run recorded one."""
    code = run.info.get("code")
    return str(code.get("source_sha256"))[:8] if isinstance(code, dict) else None


def _split(system: System, name: str, fact: Callable[[Run], Any]) -> list[System]:
    """Split a system by the values of `fact`. A run whose value is unknown joins the first part."""
    known = list(dict.fromkeys(value for value in map(fact, system.runs) if value is not None))
    if len(known) < 2:
        return [system]
    parts = partition(system.runs, lambda run: known[0] if fact(run) is None else fact(run))
    return [System(system.settings | {name: value}, members) for value, members in parts.items()]


def _repeats(runs: list[Run]) -> list[list[Run]]:
    """Find the sets of runs that have both the same learning rate and the same seed."""
    seeded = [run for run in runs if run.seed is not None and run.status in ("finished", "diverged")]
    return [same for same in partition(seeded, lambda run: (run.learning_rate, run.seed)).values() if len(same) > 1]


def _separate_repeats(system: System) -> list[System]:
    """Deal with a seed that was run twice, which must not count as two independent runs.

    If the code, an incidental setting or the folder separates the repeats, they are two versions of the experiment and
    become two systems. Otherwise the later runs are marked as duplicates.
    """
    repeats = _repeats(system.runs)
    if not repeats:
        return [system]
    keys = dict.fromkeys(key for run in system.runs for key in run.settings if _INCIDENTAL.fullmatch(key))
    facts: dict[str, Callable[[Run], Any]] = {"code": code_version}
    facts |= {key: partial(_setting, key) for key in keys}
    one_seed = len({(run.learning_rate, run.seed) for run in system.runs}) == 1
    if one_seed or not all(_same_transcripts(same[0], run) for same in repeats for run in same):
        facts["folder"] = lambda run: str(run.path if one_seed else run.path.parent)
    for name, fact in facts.items():
        parts = _split(system, name, fact)
        if not any(_repeats(part.runs) for part in parts):
            return parts
    for first, *others in repeats:
        for run in others:
            run.status = "duplicate"
            run.reason = f"the same settings and seed as {first.path}, which counts"
    return [system]


def _setting(key: str, run: Run) -> Any:
    return run.settings.get(key)


def _same_transcripts(one: Run, other: Run) -> bool:
    return [each.hyps for each in one.sets.values()] == [each.hyps for each in other.sets.values()]


def choose_learning_rate(system: System, metric: str) -> None:
    """Set `system.chosen` to the group with the fewest diverged runs, and among those the best dev error rate.

    Only the seeds that were run at every learning rate count, so that adding seeds to the best one does not change the
    choice. The test set is not looked at.
    """
    tried = [group for group in system.groups if group.ended]
    if len(system.groups) == 1 or not any(group.finished for group in tried):
        system.chosen = system.groups[0]
        return
    if any(len(group.scored("dev")) < len(group.finished) for group in tried):
        return
    counts = Counter(seed for group in tried for seed in dict.fromkeys(run.seed for run in group.ended))
    shared_seeds = [seed for seed, count in counts.items() if count == len(tried) and seed is not None]
    sort_keys = {}
    for group in tried:
        runs = [run for run in group.ended if run.seed in shared_seeds or not shared_seeds]
        error_rates = [run.sets["dev"].error_rate(metric) for run in runs if run.status == "finished"]
        group.dev_error_rate = fmean(error_rates) if error_rates else None
        diverged_fraction = 1 - len(error_rates) / len(runs)
        sort_keys[group] = (diverged_fraction, not group.finished, round((group.dev_error_rate or 0) / TIE))
    system.chosen = min(tried, key=lambda group: sort_keys[group])
    system.tied = [
        group for group in tried if group is not system.chosen and sort_keys[group] == sort_keys[system.chosen]
    ]
    system.choice_seeds = shared_seeds
