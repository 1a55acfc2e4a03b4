"""Writes the acceptance report as Markdown, to be pasted into a bug report."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

STATUS_WORDS = {"ok": "ok", "failed": "FAIL", "skipped": "skipped"}
SECTIONS = {
    "ops": "Each op against stock torch",
    "demo": "The demo",
    "peers": "Ops beside other libraries",
    "step": "The whole training step of MLPerf's RNN-T",
    "ranks": "Distributed training",
    "crowding": "Kernels beside a busy stream",
    "tiles": "Tile sizes",
    "waits": "Waits for the GPU inside a step",
    "references": "Small cases against plain references",
}


def render(report: Mapping[str, Any]) -> str:
    """Return the text of report.md from the contents of report.json."""
    hardware = ", ".join(f"{key} {value}" for key, value in report["hardware"].items())
    packages = ", ".join(f"{name} {version}" for name, version in report["packages"].items())
    lines = [
        f"# asr doctor: {_as_text(report['device'])}",
        "",
        f"**{_verdict(report)}** Sizes: {report['sizes']}. Time: {report['seconds']} s.",
        "",
        f"- {_as_text(report['platform'])}",
        f"- Hardware: {_as_text(hardware)}",
        f"- Packages: {_as_text(packages)}",
    ]
    if reason := report["fused_kernels_unavailable"]:
        lines.append(f"- **The fused kernels cannot run**, since {_as_text(reason)}. Stock torch computes every op.")
    for section, title in SECTIONS.items():
        if entries := report.get(section):
            lines += ["", f"## {title}", "", *(_table_of_ops if section == "ops" else _table)(entries)]
    return "\n".join(lines) + "\n"


def _verdict(report: Mapping[str, Any]) -> str:
    statuses = [entry["status"] for name in SECTIONS for entry in report.get(name, {}).values()]
    failures = statuses.count("failed")
    if not report["complete"]:
        return f"Not finished, with {failures} failure(s) so far."
    return f"{statuses.count('ok')} checks passed, {failures} failed and {statuses.count('skipped')} were skipped."


def _table(entries: Mapping[str, Any]) -> list[str]:
    rows = [_row([name, STATUS_WORDS[entry["status"]], entry["summary"]]) for name, entry in entries.items()]
    return ["| Check | Result | Details |", "|---|---|---|", *rows]


def _table_of_ops(entries: Mapping[str, Any]) -> list[str]:
    lines = ["| Op | Result | Fused, ms | Stock, ms | Stock / fused | Details | Sizes |", "|---" * 7 + "|"]
    for op, entry in entries.items():
        fused = entry["fused_ms"]
        stock = entry["torch_ms"]
        times = ["" if ms is None else f"{ms:.4g}" for ms in (fused, stock)]
        ratio = f"{stock / fused:.2f}×" if fused and stock else ""
        sizes = [entry.get("precision", ""), *(f"{name} {size}" for name, size in entry.get("sizes", {}).items())]
        lines.append(_row([op, STATUS_WORDS[entry["status"]], *times, ratio, entry["summary"], ", ".join(sizes)]))
    return lines


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_as_text, cells))} |"


def _as_text(text: str) -> str:
    """Escape what Markdown would read as markup, since error messages can hold anything."""
    return re.sub(r"[\\`*<>\[\]|]|(?<![^\W_])_", r"\\\g<0>", " ".join(text.split()))
