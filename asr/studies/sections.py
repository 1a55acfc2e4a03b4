"""The report's tables and sentences, which the terminal, Markdown and HTML share."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from asr.errors import some
from asr.studies.groups import partition
from asr.studies.labels import shown
from asr.studies.report import Report
from asr.studies.text_tables import Table, as_markdown, as_text, markdown, printable

MOST_CONTRASTED_PAIRS = 45  # those of ten systems; report.json has all
_NONE = "n/a"


@dataclass(frozen=True)
class Section:
    title: str
    explanation: str
    table: Table


def _figure(value: float | None, form: str = ".2f") -> str:
    return _NONE if value is None else format(value, form)


def interval(entry: dict[str, Any], form: str = ".2f") -> str:
    if entry["low"] is None:
        return _figure(entry["mean"], form)
    return f"{entry['mean']:{form}} [{entry['low']:{form}}, {entry['high']:{form}}]"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    return (
        f"{seconds:.0f} s"
        if seconds < 180
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def _count(group: dict[str, Any]) -> str:
    others = Counter(run["status"] for run in group["run_details"] if run["status"] != "finished")
    return ", ".join([str(group["finished"]), *(f"{count} {status}" for status, count in others.items())])


def _bounds(group: dict[str, Any]) -> str:
    if group["bounds"] is None:
        return _NONE
    shares = {name: "<0.1%" if 0 < share < 0.001 else f"{share:.1%}" for name, share in group["bounds"].items()}
    return ", ".join(f"{name} {share}" for name, share in shares.items()) or "none in force"


def scope(report: Report) -> str:
    runs = sum(len(group["runs"]) for group in report["groups"])
    sets = "; ".join(
        f"{each['utterances']:,} utterances, {each['words']:,} words"
        + (f", {each['speakers']} speakers" if each["speakers"] else "")
        for each in report["references"]
    )
    counts = f"Runs: {runs}. Groups: {len(report['groups'])}."
    return f"{counts} {report['set'].capitalize()} set: {sets}." if sets else counts


def headline(report: Report) -> str:
    """Where the system with the lowest mean stands."""
    name, metric = report["set"], report["metric"]
    scored = [group for group in report["groups"] if group["compared"] and group[name][metric]["mean"] is not None]
    if len(report["references"]) != 1 or len(scored) < 2:
        return ""
    best = min(scored, key=lambda group: group[name][metric]["mean"])
    sentences = [f"{best['name']} has the lowest mean {name} {metric.upper()}, {best[name][metric]['mean']:.2f}%."]
    own = [pair for pair in report["pairs"] if pair["compared"] and best["name"] in (pair["first"], pair["second"])]
    for different, start in (True, "It is better than"), (False, "There is no detectable difference from"):
        rivals = [p["second" if p["first"] == best["name"] else "first"] for p in own if p["different"] == different]
        sentences += [f"{start} {some(rivals, 8)}."] if rivals else []
    for group in scored:
        if diverged := sum(run["status"] == "diverged" for run in group["run_details"]):
            sentences.append(
                f"That leaves out the {diverged} of {len(group['runs'])} runs of {group['name']} that diverged."
            )
    if single := [group["name"] for group in scored if group["finished"] == 1]:
        sentences.append(f"The seed noise of {some(single, 8)} is unknown.")
    return " ".join(sentences)


def results(report: Report) -> Section:
    name, metric = report["set"], report["metric"]
    groups = [group for group in report["groups"] if group["compared"]]
    columns = {
        "System": [group["name"] for group in groups],
        "Runs": [_count(group) for group in groups],
        "Rate": [_figure(group["lr"], ".4g") for group in groups],
        f"Dev {metric.upper()}": [_figure(group["dev"][metric]["mean"]) for group in groups],
        f"{name.capitalize()} WER": [interval(group[name]["wer"]) for group in groups],
        f"{name.capitalize()} CER": [interval(group[name]["cer"]) for group in groups],
        "Time": [_duration(group["train_seconds"]) for group in groups],
        "Samples": [_figure(group["samples"], ",.0f") for group in groups],
        "Steps on which a bound acted": [_bounds(group) for group in groups],
    }
    known = {title: cells for title, cells in columns.items() if set(cells) != {_NONE}}
    table = Table(list(known), list(zip(*known.values(), strict=True)), 2, "Steps on which a bound acted" in known)
    explanation = "Means over seeds; error rates in percent. Brackets hold 95% intervals for seed and test-set noise."
    return Section("Results", explanation, table)


def differences(report: Report) -> Section:
    metric, pairs = report["metric"], report["pairs"]
    other = "cer" if metric == "wer" else "wer"

    def p_value(p: float | None) -> str:
        return "<0.001" if p is not None and p < 0.001 else _figure(p, ".3f")

    rows = [
        [
            *(pair["first"], pair["second"]),
            *(interval(pair[each], "+.2f") for each in (other, metric)),
            *(p_value(pair[metric]["adjusted_p"]), pair["verdict"]),
        ]
        for pair in pairs
    ]
    header = ["A", "B", f"{other.upper()} of A less B", f"{metric.upper()} of A less B", "p", "Verdict"]
    explanation = (
        f"On {report['set']}, in points, with paired 95% intervals; below 0, A is better. The verdict is on "
        f"{metric.upper()}. It and p allow for the number of pairs, {sum(pair['compared'] for pair in pairs)}, by "
        "Holm's method. Where no difference is detectable, the interval says how large one could still be."
    )
    return Section("Differences", explanation, Table(header, rows, 2, last_is_text=True))


def rates(report: Report) -> Section:
    rows, swept = [], [group for group in report["groups"] if group["rate_sweep"]]
    for group in swept:
        sweep = group["rate_sweep"]
        choice = ("chosen, at the edge" if sweep["edge"] else "chosen") if sweep["chosen"] else ""
        seeds = ", ".join(map(shown, sweep["seeds"])) or "all"
        figures = _figure(group["lr"], ".4g"), _figure(sweep["dev"])
        rows.append([group["system"], _count(group), seeds, choice, *figures, _bounds(group)])
    header = ["System", "Runs", "Seeds used", "Choice", "Rate", f"Dev {report['metric'].upper()}"]
    explanation = "Each system's rate is chosen on dev, by the seeds that all its rates have. Test plays no part."
    return Section("Learning rates", explanation, Table([*header, "Steps on which a bound acted"], rows, 4, True))


def settings(report: Report) -> Section:
    by_system = partition(report["groups"], lambda group: group["system"])
    systems = {label: groups[0]["settings"] for label, groups in by_system.items()}
    keys = sorted({key for own in systems.values() for key in own})
    rows = [[key, *(own.get(key, "") for own in systems.values())] for key in keys]
    explanation = "All that differs between the systems, seed and rate aside."
    return Section("Settings", explanation, Table(["Setting", *systems], rows, len(systems) + 1))


def runs(report: Report, all_of_them: bool = True) -> Section:
    metric = report["metric"]
    rows = [
        [
            *(run["folder"], group["label"], f"{run['status']}: {run['reason']}".removesuffix(": ")),
            _NONE if run["seed"] is None else shown(run["seed"]),
            *(_figure(run.get(name, {}).get(metric)) for name in ("dev", "test")),
            _duration(run["train_seconds"]),
        ]
        for group in report["groups"]
        for run in group["run_details"]
        if all_of_them or run["status"] != "finished"
    ]
    header = ["Run", "Group", "Status", "Seed", f"Dev {metric.upper()}", f"Test {metric.upper()}", "Time"]
    if all_of_them:
        return Section("Runs", "Every run that was found.", Table(header, rows, 3))
    rows = [[row[0], row[2]] for row in rows]
    return Section("Runs without a result", "These are in no mean.", Table(["Run", "Status"], rows, 2))


def contrasted_pairs(report: Report) -> list[dict[str, Any]]:
    return [pair for pair in report["pairs"] if pair["utterances"]][:MOST_CONTRASTED_PAIRS]


def utterances(pair: dict[str, Any]) -> Section:
    rows = [
        [each["id"], *map(" ".join, (each["ref"], *each["hyps"])), *(f"{count:.1f}" for count in each["errors"])]
        for each in pair["utterances"]
    ]
    header = ["Utterance", "Reference", "A", "B", "Errors of A", "Errors of B"]
    explanation = "Errors are means over seeds. Each transcript is that of the run nearest to the mean."
    title = f"Utterances that differ most: {pair['first']} (A) and {pair['second']} (B)"
    return Section(title, explanation, Table(header, rows, 4))


def for_terminal(report: Report) -> str:
    sections = results(report), differences(report), rates(report), runs(report, all_of_them=False)
    parts = [f"{each.title}. {each.explanation}\n\n{as_text(each.table)}" for each in sections if each.table.rows]
    warnings = "\n".join(f"warning: {printable(warning)}" for warning in report["warnings"])
    return "\n\n".join(filter(None, [scope(report), *parts, printable(headline(report)), warnings]))


def for_markdown(report: Report) -> str:
    sections = [results(report), differences(report), rates(report), settings(report), runs(report)]
    sections += map(utterances, contrasted_pairs(report))
    parts = [
        f"## {markdown(each.title)}\n\n{each.explanation}\n\n{as_markdown(each.table)}"
        for each in sections
        if each.table.rows
    ]
    warnings = "\n".join(f"- **Warning.** {markdown(warning)}" for warning in report["warnings"])
    opening = "# Comparison of runs", f"{scope(report)} {markdown(headline(report))}".strip(), warnings
    return "\n\n".join(filter(None, [*opening, *parts])) + "\n"
