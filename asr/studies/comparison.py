"""Which system is better, by how much, and what the reader should be wary of."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from asr.errors import some
from asr.studies import intervals
from asr.studies.groups import Group, System, choose_rate, code_of
from asr.studies.intervals import ALPHA, Estimate
from asr.studies.labels import shown
from asr.studies.runs import Run
from asr.studies.scored_sets import METRICS, Reference

NO_DIFFERENCE = "no detectable difference"
_UTTERANCES = 10


@dataclass(eq=False)
class Pair:
    first: Group
    second: Group
    obstacle: str = ""  # why the two are not compared
    differences: dict[str, Estimate] = field(default_factory=dict)  # by metric
    adjusted_p: dict[str, float] = field(default_factory=dict)

    def better(self, metric: str) -> Group | None:
        if self.obstacle or self.adjusted_p[metric] >= ALPHA:
            return None
        return self.first if self.differences[metric].mean < 0 else self.second


@dataclass(frozen=True)
class Contrast:
    """An utterance on which two groups differ: each one's mean errors, and the transcript of its most typical run."""

    id: str
    ref: list[str]
    errors: list[float]
    hyps: list[list[str]]


class Comparison:
    def __init__(self, systems: list[System], metric: str | None = None) -> None:
        self.systems = systems
        self.groups = [group for system in systems for group in system.groups]
        self.runs = [run for group in self.groups for run in group.runs]
        by_characters = all(run.settings.get("decode.choose_by") == "cer" for run in self.runs)
        self.metric = metric or ("cer" if by_characters else "wer")
        finished = [run for group in self.groups for run in group.finished]
        self.set = "dev" if finished and not any("test" in run.sets for run in finished) else "test"
        for system in systems:
            choose_rate(system, self.metric)
        self.compared = [g for system in systems for g in ([system.chosen] if system.chosen else system.groups)]
        pairs = list(itertools.combinations(self.compared, 2))
        if len(systems) == 1 and (best := systems[0].chosen):  # then the rates are all there is to compare
            pairs, self.compared = [(best, group) for group in self.groups if group is not best], self.groups
        self.pairs = [self._pair(*groups) for groups in pairs]
        self.tested = [pair for pair in self.pairs if not pair.obstacle]
        for each in METRICS:
            adjusted = intervals.holm(np.array([pair.differences[each].p for pair in self.tested]))
            for pair, p in zip(self.tested, adjusted.tolist(), strict=True):
                pair.adjusted_p[each] = p

    def name(self, group: Group) -> str:
        """A system's chosen group goes by the system's name."""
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
                _errors(first, self.set, metric), _errors(second, self.set, metric), _tokens(reference, metric)
            )
            for metric in METRICS
        }
        if np.isnan(differences["wer"].standard_error):
            return Pair(first, second, "one utterance is too few")
        return Pair(first, second, "", differences)

    def verdict(self, pair: Pair, metric: str) -> str:
        if pair.obstacle:
            return f"not compared: {pair.obstacle}"
        if better := pair.better(metric):
            verdict = f"{self.name(better)} is better"
        else:
            alone = pair.differences[metric].p < ALPHA
            verdict = NO_DIFFERENCE + (f", allowing for {len(self.tested)} pairs" if alone else "")
        groups = pair.first, pair.second
        caveats = ["seed noise unknown"] if all(len(group.scored(self.set)) == 1 for group in groups) else []
        caveats += ["diverged runs aside"] if any(group.ended != group.finished for group in groups) else []
        return verdict + (f" ({'; '.join(caveats)})" if caveats else "")

    def contrasts(self, pair: Pair) -> list[Contrast]:
        if pair.obstacle or not (reference := pair.first.reference(self.set)):
            return []
        sets = [[run.sets[self.set] for run in group.scored(self.set)] for group in (pair.first, pair.second)]
        errors = [np.array([each.errors[self.metric] for each in side]) for side in sets]
        gaps, ids, found = np.abs(errors[0].mean(0) - errors[1].mean(0)), list(reference.words), []
        for index in np.argsort(-gaps, kind="stable")[: min(_UTTERANCES, np.count_nonzero(gaps))]:
            name, counts = ids[index], [side[:, index] for side in errors]
            typical = [side[np.abs(own - own.mean()).argmin()] for side, own in zip(sets, counts, strict=True)]
            means = [float(own.mean()) for own in counts]
            found.append(Contrast(name, reference.words[name], means, [each.hyps[name] for each in typical]))
        return found

    def warnings(self) -> list[str]:
        found = []
        if single := [self.name(group) for group in self.compared if len(group.finished) == 1]:
            found.append(
                f"Only one run of {some(single, 8)}: how far another seed would move it is unknown, so intervals may "
                "be too narrow. Run three seeds or more."
            )
        for system in self.systems:
            if system.chosen is None:
                found.append(f"{system.label} has no dev results to choose a rate by, so each rate is compared.")
            elif system.edge:
                found.append(
                    f"The best rate of {system.label}, {shown(system.chosen.rate)}, is at the edge of the sweep: it is "
                    f"the {system.edge} that was tried. Try a {system.edge.replace('est', 'er')} one."
                )
        for group in self.groups:
            if len(group.finished) < len(group.runs):
                found.append(f"{group.label}: {describe_runs(group.runs)}. Error rates are of finished runs only.")
        if len(references := self.references()) > 1:
            names = [some([self.name(g) for g in self.compared if g.reference(self.set) is r]) for r in references]
            found.append(f"Runs scored on different references are not compared. These share one: {'; '.join(names)}.")
        if any(reference.speakers is None for reference in references):
            found.append(
                "Speakers are unknown, or there is only one, so utterances are resampled. The intervals then hold "
                "for these speakers, and are too narrow for new ones."
            )
        if mixed := [self.name(g) for g in self.compared if len({code_of(run) for run in g.finished} - {None}) > 1]:
            found.append(f"The runs of {some(mixed)} were trained by different versions of the code.")
        if any(run.info.get("synthetic") for run in self.runs):
            found.append("The speech is synthetic, so these figures say little about people's.")
        return found

    def references(self) -> list[Reference]:
        return list(dict.fromkeys(found for group in self.compared if (found := group.reference(self.set))))


def error_rate(group: Group, name: str, metric: str) -> Estimate | None:
    reference = group.reference(name)
    return intervals.error_rate(_errors(group, name, metric), _tokens(reference, metric)) if reference else None


def describe_runs(runs: list[Run]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items())


def _errors(group: Group, name: str, metric: str) -> NDArray:
    sets = [run.sets[name] for run in group.scored(name)]
    return np.array([each.reference.by_unit(each.errors[metric]) for each in sets])


def _tokens(reference: Reference, metric: str) -> NDArray:
    return reference.by_unit(reference.tokens[metric])
