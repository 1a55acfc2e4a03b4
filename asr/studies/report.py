"""A comparison as plain data: report.json, from which every table is made."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from statistics import fmean
from typing import Any

from asr.studies.comparison import Comparison, Pair, error_rate
from asr.studies.groups import Group
from asr.studies.intervals import Estimate
from asr.studies.labels import differing_keys, shown
from asr.studies.runs import SETS, Run
from asr.studies.scored_sets import METRICS

FORMAT = 1

Report = dict[str, Any]


def build_report(comparison: Comparison) -> Report:
    keys = differing_keys(comparison.systems)
    return {
        "format": FORMAT,
        "set": comparison.set,
        "metric": comparison.metric,
        "references": [
            {
                "utterances": len(reference.words),
                "words": int(reference.tokens["wer"].sum()),
                "speakers": None if reference.speakers is None else int(reference.speakers.max()) + 1,
            }
            for reference in comparison.references()
        ],
        "warnings": comparison.warnings(),
        "groups": [_group(comparison, group, keys) for group in comparison.groups],
        "pairs": [_pair(comparison, pair) for pair in comparison.pairs],
    }


def _number(value: Any) -> float | None:
    return round(float(value), 4) if math.isfinite(value) else None


def _interval(estimate: Estimate | None, floor: float = -math.inf) -> dict[str, float | None]:
    if estimate is None:
        return dict.fromkeys(("mean", "low", "high"))
    low = _number(estimate.low)
    return {"mean": _number(estimate.mean), "low": low and max(low, floor), "high": _number(estimate.high)}


def _mean(values: Iterable[Any]) -> float | None:
    known = [value for value in values if isinstance(value, int | float)]
    return _number(fmean(known)) if known else None


def _group(comparison: Comparison, group: Group, keys: list[str]) -> dict[str, Any]:
    system, counted = comparison.system_of(group), group.finished or group.runs
    swept = len(system.groups) > 1
    sweep = {"chosen": system.chosen is group, "dev": group.choice_dev, "seeds": system.choice_seeds}
    return {
        "label": group.label,
        "name": comparison.name(group),
        "system": system.label,
        "settings": {key: shown(system.settings[key]) for key in keys if key in system.settings},
        "lr": group.rate if group.rate is not None and math.isfinite(group.rate) else None,
        "rate_sweep": sweep | {"edge": system.edge if system.chosen is group else None} if swept else None,
        "compared": group in comparison.compared,
        "runs": [str(run.path) for run in group.runs],
        "finished": len(group.finished),
        **{name: {metric: _interval(error_rate(group, name, metric), 0) for metric in METRICS} for name in SETS},
        "train_seconds": _mean(run.info.get("train_seconds") for run in counted),
        "samples": _mean(run.info.get("samples") for run in counted),
        "bounds": _bounds(group.finished),
        "run_details": [_run(run) for run in group.runs],
    }


def _bounds(runs: list[Run]) -> dict[str, float] | None:
    """For each bound in force, the share of steps on which it acted; and of those skipped, if any were."""
    tallies = [run.info["bounds"] for run in runs if isinstance(run.info.get("bounds"), dict)]
    if not (steps := sum(tally.get("steps", 0) for tally in tallies)):
        return None
    counts: dict[str, int] = {}
    for tally in tallies:
        for name, acted in tally.get("acted", {}).items():
            counts[name] = counts.get(name, 0) + acted["steps"]
    if skipped := sum(tally.get("skipped", 0) for tally in tallies):
        counts["skipped"] = skipped
    return {name: count / steps for name, count in counts.items()}


def _run(run: Run) -> dict[str, Any]:
    return {
        "folder": str(run.path),
        "seed": run.seed,
        "status": run.status,
        "reason": run.reason,
        **{name: {metric: _number(each.rate(metric)) for metric in METRICS} for name, each in run.sets.items()},
        "train_seconds": _mean([run.info.get("train_seconds")]),
        "samples": _mean([run.info.get("samples")]),
    }


def _pair(comparison: Comparison, pair: Pair) -> dict[str, Any]:
    def of(metric: str) -> dict[str, Any]:
        better = pair.better(metric)
        return _interval(pair.differences.get(metric)) | {
            "adjusted_p": pair.adjusted_p.get(metric),
            "better": better and comparison.name(better),
            "verdict": comparison.verdict(pair, metric),
        }

    return {
        "first": comparison.name(pair.first),
        "second": comparison.name(pair.second),
        "compared": not pair.obstacle,
        "different": None if pair.obstacle else pair.better(comparison.metric) is not None,
        "verdict": comparison.verdict(pair, comparison.metric),
        **{metric: of(metric) for metric in METRICS},
        "utterances": [asdict(contrast) for contrast in comparison.contrasts(pair)],
    }
