"""Turns a comparison into the plain data of report.json, from which every table is made."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from statistics import fmean
from typing import Any

from asr.studies.comparison import Comparison, Pair, error_rate
from asr.studies.groups import Group
from asr.studies.intervals import Estimate
from asr.studies.labels import differing_keys, format_setting
from asr.studies.runs import SETS, Run
from asr.studies.scored_sets import METRICS

FORMAT = 1

Report = dict[str, Any]


def build_report(comparison: Comparison) -> Report:
    """Return the content of report.json."""
    differing = differing_keys(comparison.systems)
    return {
        "format": FORMAT,
        "set": comparison.set,
        "set_name": comparison.set_name,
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
        "groups": [_group(comparison, group, differing) for group in comparison.groups],
        "pairs": [_pair(comparison, pair) for pair in comparison.pairs],
    }


def _number(value: Any) -> float | None:
    """Round a number for JSON, which has no NaN or infinity."""
    return round(float(value), 4) + 0.0 if math.isfinite(value) else None  # adding 0 turns -0 into 0


def _interval(estimate: Estimate | None, floor: float = -math.inf) -> dict[str, float | None]:
    if estimate is None:
        return dict.fromkeys(("mean", "low", "high"))
    low = _number(estimate.low)
    return {"mean": _number(estimate.mean), "low": low and max(low, floor), "high": _number(estimate.high)}


def _mean(values: Iterable[Any]) -> float | None:
    known = [value for value in values if isinstance(value, int | float)]
    return _number(fmean(known)) if known else None


def _group(comparison: Comparison, group: Group, differing: list[str]) -> dict[str, Any]:
    system = comparison.system_of(group)
    counted = group.finished or group.runs
    chosen = system.chosen is group
    sweep = {
        "chosen": chosen,
        "tied": group in system.tied or (chosen and bool(system.tied)),
        "dev": group.dev_error_rate,
        "seeds": system.choice_seeds,
        "edge": system.edge if chosen else None,
    }
    return {
        "label": group.label,
        "name": comparison.name(group),
        "system": system.label,
        "settings": {key: format_setting(system.settings[key]) for key in differing if key in system.settings},
        "lr": group.learning_rate if group.learning_rate is not None and math.isfinite(group.learning_rate) else None,
        "rate_sweep": sweep if len(system.groups) > 1 else None,
        "compared": group in comparison.compared,
        "runs": [str(run.path) for run in group.runs],
        "finished": len(group.finished),
        **{name: {metric: _interval(error_rate(group, name, metric), floor=0) for metric in METRICS} for name in SETS},
        "train_seconds": _mean(run.info.get("train_seconds") for run in counted),
        "samples": _mean(run.info.get("samples") for run in counted),
        "bounds": _bounds(group.finished),
        "run_details": [_run(run) for run in group.runs],
    }


def _bounds(runs: list[Run]) -> dict[str, float] | None:
    """Return the fraction of steps on which each clip or cap acted, and the fraction that was skipped, if any."""
    tallies = [run.info["bounds"] for run in runs if isinstance(run.info.get("bounds"), dict)]
    steps = sum(tally.get("steps", 0) for tally in tallies)
    if not steps:
        return None
    counts: dict[str, int] = {}
    for tally in tallies:
        for name, acted in tally.get("acted", {}).items():
            counts[name] = counts.get(name, 0) + acted["steps"]
    skipped = sum(tally.get("skipped", 0) for tally in tallies)
    if skipped:
        counts["skipped"] = skipped
    return {name: count / steps for name, count in counts.items()}


def _run(run: Run) -> dict[str, Any]:
    return {
        "folder": str(run.path),
        "seed": run.seed,
        "status": run.status,
        "reason": run.reason,
        **{name: {metric: _number(each.error_rate(metric)) for metric in METRICS} for name, each in run.sets.items()},
        "train_seconds": _mean([run.info.get("train_seconds")]),
        "samples": _mean([run.info.get("samples")]),
    }


def _pair(comparison: Comparison, pair: Pair) -> dict[str, Any]:
    def outcome(metric: str) -> dict[str, Any]:
        better = pair.better(metric)
        return _interval(pair.differences.get(metric)) | {
            "adjusted_p": pair.adjusted_p.get(metric),
            "tie": pair.is_tie(metric),
            "better": better and comparison.name(better),
            "verdict": comparison.verdict(pair, metric),
        }

    return {
        "first": comparison.name(pair.first),
        "second": comparison.name(pair.second),
        "compared": not pair.obstacle,
        "different": None if pair.obstacle else pair.better(comparison.metric) is not None,
        "verdict": comparison.verdict(pair, comparison.metric),
        **{metric: outcome(metric) for metric in METRICS},
        "utterances": [asdict(contrast) for contrast in comparison.contrasts(pair)],
    }
