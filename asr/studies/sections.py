"""The report's tables and sentences, which the terminal, Markdown and HTML share."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from asr.errors import some
from asr.studies.groups import partition
from asr.studies.labels import format_setting
from asr.studies.report import Report
from asr.studies.runs import SETS
from asr.studies.text_tables import Table, as_markdown, as_text, escape_markdown, printable

_MOST_CONTRASTED_PAIRS = 45  # ten systems make this many pairs; report.json always has all of them
_NONE = "n/a"
_BOUNDS_HEADER = "Steps on which a clip or cap acted"


@dataclass(frozen=True)
class Section:
    title: str
    explanation: str
    table: Table


def _number(value: float | None, form: str = ".2f") -> str:
    return _NONE if value is None else format(value, form)


def _interval(entry: dict[str, Any], form: str = ".2f") -> str:
    if entry["low"] is None:
        return _number(entry["mean"], form)
    return f"{entry['mean']:{form}} [{entry['low']:{form}}, {entry['high']:{form}}]"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    if seconds < 180:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def _p_value(p: float | None) -> str:
    return "<0.001" if p is not None and p < 0.001 else _number(p, ".3f")


def _status(run: dict[str, Any]) -> str:
    return f"{run['status']}: {run['reason']}".removesuffix(": ")


def _run_counts(group: dict[str, Any]) -> str:
    others = Counter(run["status"] for run in group["run_details"] if run["status"] != "finished")
    return ", ".join([str(group["finished"]), *(f"{count} {status}" for status, count in others.items())])


def _bounds(group: dict[str, Any]) -> str:
    if group["bounds"] is None:
        return _NONE
    parts = [
        f"{name} <0.1%" if 0 < fraction < 0.001 else f"{name} {fraction:.1%}"
        for name, fraction in group["bounds"].items()
    ]
    return ", ".join(parts) or "none in force"


def set_title(name: str) -> str:
    """Return a set's name for the start of a heading. A name that the user has chosen keeps its spelling."""
    return name.capitalize() if name in SETS else name


def scope(report: Report) -> str:
    """Say how many runs and groups were found, and how large the scored set is."""
    runs = sum(len(group["runs"]) for group in report["groups"])
    sets = "; ".join(
        f"{each['utterances']:,} utterances, {each['words']:,} words"
        + (f", {each['speakers']} speakers" if each["speakers"] else "")
        for each in report["references"]
    )
    counts = f"Runs: {runs}. Groups: {len(report['groups'])}."
    return f"{counts} {set_title(report['set_name'])} set: {sets}." if sets else counts


def headline(report: Report) -> str:
    """Say which system has the lowest error rate and which others it beats. Without a comparison, return ""."""
    name = report["set"]
    metric = report["metric"]
    scored = [group for group in report["groups"] if group["compared"] and group[name][metric]["mean"] is not None]
    if len(report["references"]) != 1 or len(scored) < 2:
        return ""
    best = min(scored, key=lambda group: group[name][metric]["mean"])
    lowest = best[name][metric]["mean"]
    tied = [group["name"] for group in scored if group[name][metric]["mean"] == lowest]
    figure = f"the lowest mean {report['set_name']} {metric.upper()}, {lowest:.2f}%."
    sentences = [f"{best['name']} has {figure}" if len(tied) == 1 else f"It is a tie: {some(tied, 8)} share {figure}"]
    subject = "It" if len(tied) == 1 else best["name"]
    pairs = [pair for pair in report["pairs"] if pair["compared"] and best["name"] in (pair["first"], pair["second"])]
    pairs = [pair for pair in pairs if not (pair["first"] in tied and pair["second"] in tied)]
    for different, opening in (True, f"{subject} is better than"), (False, "There is no detectable difference from"):
        rivals = [
            pair["second"] if pair["first"] == best["name"] else pair["first"]
            for pair in pairs
            if pair["different"] == different
        ]
        if rivals:
            sentences.append(f"{opening} {some(rivals, 8)}.")
    for group in scored:
        diverged = [run for run in group["run_details"] if run["status"] == "diverged"]
        if diverged:
            sentences.append(
                f"That leaves out the {len(diverged)} of {len(group['runs'])} runs of {group['name']} that diverged."
            )
    with_one_run = [group["name"] for group in scored if group["finished"] == 1]
    if with_one_run:
        sentences.append(f"The seed noise of {some(with_one_run, 8)} is unknown.")
    return " ".join(sentences)


def results(report: Report) -> Section:
    """Tabulate the error rates and the cost of each compared group."""
    name = report["set"]
    metric = report["metric"]
    title = set_title(report["set_name"])
    groups = [group for group in report["groups"] if group["compared"]]
    columns = {
        "System": [group["name"] for group in groups],
        "Runs": [_run_counts(group) for group in groups],
        "Learning rate": [_number(group["lr"], ".4g") for group in groups],
        f"Dev {metric.upper()}": [_number(group["dev"][metric]["mean"]) for group in groups],
        f"{title} WER": [_interval(group[name]["wer"]) for group in groups],
        f"{title} CER": [_interval(group[name]["cer"]) for group in groups],
        "Time": [_duration(group["train_seconds"]) for group in groups],
        "Samples": [_number(group["samples"], ",.0f") for group in groups],
        _BOUNDS_HEADER: [_bounds(group) for group in groups],
    }
    known = {title: cells for title, cells in columns.items() if set(cells) != {_NONE}}
    rows = list(zip(*known.values(), strict=True))
    table = Table(list(known), rows, text_columns=2, last_is_text=_BOUNDS_HEADER in known)
    explanation = (
        "Each figure is a mean over seeds, and error rates are in percent. Brackets hold 95% confidence intervals, "
        "which cover the noise of both the seeds and the test set."
    )
    return Section("Results", explanation, table)


def differences(report: Report) -> Section:
    """Tabulate the difference within each pair, with its verdict."""
    metric = report["metric"]
    other_metric = "cer" if metric == "wer" else "wer"
    rows = [
        [
            pair["first"],
            pair["second"],
            _interval(pair[other_metric], "+.2f"),
            _interval(pair[metric], "+.2f"),
            _p_value(pair[metric]["adjusted_p"]),
            pair["verdict"],
        ]
        for pair in report["pairs"]
    ]
    header = ["A", "B", f"{other_metric.upper()} of A minus B", f"{metric.upper()} of A minus B", "p", "Verdict"]
    tested = [pair for pair in report["pairs"] if pair["compared"]]
    explanation = (
        f"Differences on {report['set_name']} are in percentage points, with paired 95% confidence intervals; "
        f"below 0, A is better. The verdict is on {metric.upper()}. The verdict and p are corrected for the number of "
        f"pairs, {len(tested)}, by Holm's method. Where no difference is detectable, the interval says how large one "
        "could still be."
    )
    return Section("Differences", explanation, Table(header, rows, text_columns=2, last_is_text=True))


def learning_rates(report: Report) -> Section:
    """Tabulate the learning rates of each system that was run at several."""
    rows = []
    for group in report["groups"]:
        sweep = group["rate_sweep"]
        if not sweep:
            continue
        choice = ""
        if sweep["tied"]:
            choice = "chosen, in a tie" if sweep["chosen"] else "in a tie"
        elif sweep["chosen"]:
            choice = "chosen, at the edge" if sweep["edge"] else "chosen"
        seeds = ", ".join(map(format_setting, sweep["seeds"])) or "all"
        numbers = [_number(group["lr"], ".4g"), _number(sweep["dev"]), _bounds(group)]
        rows.append([group["system"], _run_counts(group), seeds, choice, *numbers])
    dev_header = f"Dev {report['metric'].upper()}"
    header = ["System", "Runs", "Seeds used", "Choice", "Learning rate", dev_header, _BOUNDS_HEADER]
    explanation = (
        "Each system's learning rate is chosen on dev, using only the seeds that were run at all of its learning "
        "rates. The test set plays no part in the choice."
    )
    return Section("Learning rates", explanation, Table(header, rows, text_columns=4, last_is_text=True))


def settings(report: Report) -> Section:
    """Tabulate the settings in which the systems differ."""
    by_system = partition(report["groups"], lambda group: group["system"])
    systems = {label: groups[0]["settings"] for label, groups in by_system.items()}
    keys = sorted({key for own in systems.values() for key in own})
    rows = [[key, *(own.get(key, "") for own in systems.values())] for key in keys]
    explanation = "These are all the settings that differ between the systems, apart from seed and learning rate."
    return Section("Settings", explanation, Table(["Setting", *systems], rows, text_columns=len(systems) + 1))


def runs(report: Report) -> Section:
    """Tabulate every run, with its status."""
    metric = report["metric"]
    rows = [
        [
            run["folder"],
            group["label"],
            _status(run),
            _NONE if run["seed"] is None else format_setting(run["seed"]),
            _number(run.get("dev", {}).get(metric)),
            _number(run.get("test", {}).get(metric)),
            _duration(run["train_seconds"]),
        ]
        for group in report["groups"]
        for run in group["run_details"]
    ]
    test = set_title(report["set_name"]) if report["set"] == "test" else "Test"
    header = ["Run", "Group", "Status", "Seed", f"Dev {metric.upper()}", f"{test} {metric.upper()}", "Time"]
    return Section("Runs", "This lists every run that was found.", Table(header, rows, text_columns=3))


def _runs_without_result(report: Report) -> Section:
    all_runs = [run for group in report["groups"] for run in group["run_details"]]
    rows = [[run["folder"], _status(run)] for run in all_runs if run["status"] != "finished"]
    table = Table(["Run", "Status"], rows, text_columns=2)
    return Section("Runs without a result", "These are left out of every mean.", table)


def contrasted_pairs(report: Report) -> list[dict[str, Any]]:
    """Return the pairs for which the report shows the utterances on which the two systems differ most."""
    return [pair for pair in report["pairs"] if pair["utterances"]][:_MOST_CONTRASTED_PAIRS]


def utterances(pair: dict[str, Any]) -> Section:
    """Tabulate the utterances on which a pair of groups differs most."""
    rows = [
        [each["id"], *map(" ".join, (each["ref"], *each["hyps"])), *(f"{count:.1f}" for count in each["errors"])]
        for each in pair["utterances"]
    ]
    header = ["Utterance", "Reference", "A", "B", "Errors of A", "Errors of B"]
    explanation = "Error counts are means over seeds. Each transcript comes from the run that is nearest to the mean."
    title = f"Utterances that differ most: {pair['first']} (A) and {pair['second']} (B)"
    return Section(title, explanation, Table(header, rows, text_columns=4))


def for_terminal(report: Report) -> str:
    """Return what `asr compare` prints."""
    sections = results(report), differences(report), learning_rates(report), _runs_without_result(report)
    parts = [
        f"{each.title}. {printable(each.explanation)}\n\n{as_text(each.table)}" for each in sections if each.table.rows
    ]
    warnings = "\n".join(f"warning: {printable(warning)}" for warning in report["warnings"])
    return "\n\n".join(filter(None, [printable(scope(report)), *parts, printable(headline(report)), warnings]))


def for_markdown(report: Report) -> str:
    """Return the text of report.md."""
    sections = [results(report), differences(report), learning_rates(report), settings(report), runs(report)]
    sections += map(utterances, contrasted_pairs(report))
    parts = [
        f"## {escape_markdown(each.title)}\n\n{escape_markdown(each.explanation)}\n\n{as_markdown(each.table)}"
        for each in sections
        if each.table.rows
    ]
    warnings = "\n".join(f"- **Warning.** {escape_markdown(warning)}" for warning in report["warnings"])
    opening = "# Comparison of runs", escape_markdown(f"{scope(report)} {headline(report)}".strip()), warnings
    return "\n\n".join(filter(None, [*opening, *parts])) + "\n"
