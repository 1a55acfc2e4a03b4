"""Decides which system is better and by how much, and finds what the reader should be warned of."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from asr.errors import some
from asr.studies import intervals
from asr.studies.groups import TIE, Group, System, choose_learning_rate, code_version
from asr.studies.intervals import ALPHA, Estimate
from asr.studies.labels import format_setting
from asr.studies.runs import Run
from asr.studies.scored_sets import METRICS, Reference

NO_DIFFERENCE = "no detectable difference"
_CONTRASTED_UTTERANCES = 10  # for each pair


@dataclass(eq=False)
class Pair:
    """Two groups, and the difference between their error rates: the first minus the second."""

    first: Group
    second: Group
    obstacle: str = ""  # why the two cannot be compared; empty if they can
    differences: dict[str, Estimate] = field(default_factory=dict)  # by metric
    adjusted_p: dict[str, float] = field(default_factory=dict)  # by metric, after Holm's correction

    def is_tie(self, metric: str) -> bool:
        """Return whether the two groups have the same mean error rate."""
        return not self.obstacle and abs(float(self.differences[metric].mean)) < TIE

    def better(self, metric: str) -> Group | None:
        """Return the group with the lower error rate, or None if no difference is detectable."""
        if self.obstacle or self.adjusted_p[metric] >= ALPHA:
            return None
        return self.first if self.differences[metric].mean < 0 else self.second


@dataclass(frozen=True)
class Contrast:
    """An utterance on which two groups differ, with each group's mean errors and its most typical transcript."""

    id: str
    ref: list[str]
    errors: list[float]
    hyps: list[list[str]]


class Comparison:
    """Chooses each system's learning rate on dev, and tests every pair of the chosen groups.

    The pairs are tested on the test set, or on dev if no run has a test set. `set` names the one in use.

    Args:
        systems: The labelled systems.
        metric: "wer" or "cer". By default it is the one by which the runs choose their weights.
        test_name: The real name of the set that the runs hold as "test", such as one that `asr eval` has scored.
        earlier_warnings: What was found while the runs were read.
    """

    def __init__(
        self,
        systems: list[System],
        metric: str | None = None,
        test_name: str = "test",
        earlier_warnings: Sequence[str] = (),
    ) -> None:
        self._earlier_warnings = earlier_warnings
        self.systems = systems
        self.groups = [group for system in systems for group in system.groups]
        self.runs = [run for group in self.groups for run in group.runs]
        by_characters = all(run.settings.get("decode.choose_by") == "cer" for run in self.runs)
        self.metric = metric or ("cer" if by_characters else "wer")
        finished = [run for group in self.groups for run in group.finished]
        self.set = "dev" if finished and not any("test" in run.sets for run in finished) else "test"
        self.set_name = test_name if self.set == "test" else self.set
        for system in systems:
            choose_learning_rate(system, self.metric)
        if len(systems) == 1 and systems[0].chosen:  # then the learning rates are all there is to compare
            self.compared = self.groups
            pairs = [(systems[0].chosen, group) for group in self.groups if group is not systems[0].chosen]
        else:
            self.compared = []
            for system in systems:
                self.compared += [system.chosen] if system.chosen else system.groups
            pairs = list(itertools.combinations(self.compared, 2))
        self.pairs = [self._pair(*groups) for groups in pairs]
        self.tested = [pair for pair in self.pairs if not pair.obstacle]
        for each in METRICS:
            adjusted = intervals.holm(np.array([pair.differences[each].p for pair in self.tested]))
            for pair, p in zip(self.tested, adjusted.tolist(), strict=True):
                pair.adjusted_p[each] = p

    def name(self, group: Group) -> str:
        """Return the name under which a group appears. A system's chosen group takes the name of the system."""
        system = self.system_of(group)
        return system.label if system.chosen is group and len(self.systems) > 1 else group.label

    def system_of(self, group: Group) -> System:
        return next(system for system in self.systems if group in system.groups)

    def _pair(self, first: Group, second: Group) -> Pair:
        for group in first, second:
            if not group.scored(self.set):
                return Pair(first, second, f"{self.name(group)} has no finished run")
        reference = first.reference(self.set)
        if reference is None or reference is not second.reference(self.set):
            return Pair(first, second, "scored on different references")
        differences = {
            metric: intervals.difference(
                _errors_by_speaker(first, self.set, metric),
                _errors_by_speaker(second, self.set, metric),
                _tokens_by_speaker(reference, metric),
            )
            for metric in METRICS
        }
        if np.isnan(differences["wer"].standard_error):
            return Pair(first, second, "one utterance is too few")
        return Pair(first, second, "", differences)

    def verdict(self, pair: Pair, metric: str) -> str:
        """Put the outcome of a pair's test into words, with its caveats."""
        if pair.obstacle:
            return f"not compared: {pair.obstacle}"
        better = pair.better(metric)
        if better:
            verdict = f"{self.name(better)} is better"
        elif pair.differences[metric].p < ALPHA:  # significant alone, but not after Holm's correction
            verdict = f"{NO_DIFFERENCE}, allowing for {len(self.tested)} pairs"
        else:
            verdict = NO_DIFFERENCE
        caveats = ["a tie"] if pair.is_tie(metric) else []
        if len(pair.first.scored(self.set)) == 1 and len(pair.second.scored(self.set)) == 1:
            caveats.append("seed noise unknown")
        if pair.first.diverged or pair.second.diverged:
            caveats.append("diverged runs aside")
        return f"{verdict} ({'; '.join(caveats)})" if caveats else verdict

    def contrasts(self, pair: Pair) -> list[Contrast]:
        """Return the utterances on which a pair's mean error counts differ most, the largest difference first."""
        reference = pair.first.reference(self.set)
        if pair.obstacle or not reference:
            return []
        sides = [[run.sets[self.set] for run in group.scored(self.set)] for group in (pair.first, pair.second)]
        errors = [np.array([scored.errors[self.metric] for scored in side]) for side in sides]  # (runs, utterances)
        gaps = np.abs(errors[0].mean(0) - errors[1].mean(0))
        ids = list(reference.words)
        contrasts = []
        for index in np.argsort(-gaps, kind="stable")[: min(_CONTRASTED_UTTERANCES, np.count_nonzero(gaps))]:
            contrast = Contrast(ids[index], reference.words[ids[index]], errors=[], hyps=[])
            for side, side_errors in zip(sides, errors, strict=True):
                counts = side_errors[:, index]
                most_typical = side[np.abs(counts - counts.mean()).argmin()]
                contrast.errors.append(float(counts.mean()))
                contrast.hyps.append(most_typical.hyps[contrast.id])
            contrasts.append(contrast)
        return contrasts

    def warnings(self) -> list[str]:
        """List what could make the comparison misleading."""
        found = list(self._earlier_warnings)
        with_one_run = [self.name(group) for group in self.compared if len(group.finished) == 1]
        if with_one_run:
            found.append(
                f"Only one run of {some(with_one_run, 8)}: how far another seed would move it is unknown, so intervals "
                "may be too narrow. Run three seeds or more."
            )
        for system in self.systems:
            if system.chosen is None:
                found.append(f"{system.label} has no dev results to choose a learning rate by, so each is compared.")
            elif system.tied:
                rivals = some([format_setting(group.learning_rate) for group in system.tied])
                found.append(
                    f"On dev, the learning rate {format_setting(system.chosen.learning_rate)} of {system.label} ties "
                    f"with {rivals}. The lowest of them is used."
                )
            elif system.edge:
                found.append(
                    f"The best learning rate of {system.label}, {format_setting(system.chosen.learning_rate)}, is at "
                    f"the edge of the sweep: it is the {system.edge} that was tried. "
                    f"Try a {'lower' if system.edge == 'lowest' else 'higher'} one."
                )
        for group in self.groups:
            if len(group.finished) < len(group.runs):
                found.append(f"{group.label}: {_count_statuses(group.runs)}. Error rates are of finished runs only.")
        references = self.references()
        if len(references) > 1:
            names = [
                some([self.name(group) for group in self.compared if group.reference(self.set) is reference])
                for reference in references
            ]
            found.append(f"Runs scored on different references are not compared. These share one: {'; '.join(names)}.")
        if any(reference.speakers is None for reference in references):
            found.append(
                "Speakers are unknown, or there is only one, so utterances are resampled. The intervals then hold "
                "for these speakers, and are too narrow for new ones."
            )
        mixed = [group for group in self.compared if len({code_version(run) for run in group.finished} - {None}) > 1]
        if mixed:
            names = [self.name(group) for group in mixed]
            found.append(f"The runs of {some(names)} were trained by different versions of the code.")
        if any(run.info.get("synthetic") for run in self.runs):
            found.append("The speech is synthetic, so these figures say little about real speech.")
        return found

    def references(self) -> list[Reference]:
        """Return the distinct references on which the compared groups were scored."""
        references = [group.reference(self.set) for group in self.compared]
        return list(dict.fromkeys(reference for reference in references if reference))


def error_rate(group: Group, name: str, metric: str) -> Estimate | None:
    """Estimate a group's error rate on the set called `name`. Return None if no run was scored on it."""
    reference = group.reference(name)
    if reference is None:
        return None
    return intervals.error_rate(_errors_by_speaker(group, name, metric), _tokens_by_speaker(reference, metric))


def _count_statuses(runs: list[Run]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items())


def _errors_by_speaker(group: Group, name: str, metric: str) -> NDArray:
    sets = [run.sets[name] for run in group.scored(name)]
    return np.array([each.reference.sum_by_speaker(each.errors[metric]) for each in sets])


def _tokens_by_speaker(reference: Reference, metric: str) -> NDArray:
    return reference.sum_by_speaker(reference.tokens[metric])
