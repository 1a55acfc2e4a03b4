"""report.html: one file with no script, which loads nothing."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

from asr.scoring import align
from asr.scoring.transcripts import characters
from asr.studies import sections
from asr.studies.comparison import Comparison
from asr.studies.markup import Content, Markup, tag
from asr.studies.plots import Plots
from asr.studies.report import Report
from asr.studies.sections import Section
from asr.studies.text_tables import Table

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_COLOURS = ("#2f6fdb", "#e8710a", "#1a9c6b", "#d6336c", "#8a5cd6", "#a8871a", "#12a5c2", "#8c5a3c", "#7a9a1c")


def for_browser(comparison: Comparison, report: Report) -> str:
    plots, legend = Plots(comparison), _legend(comparison)
    learning, rates = plots.learning(), plots.rates()
    parts = {
        "Results": _section(sections.results(report), plots.error_rates()),
        "Differences": _section(sections.differences(report), plots.differences()),
        "Learning rates": _section(sections.rates(report), rates and [legend, rates]),
        "Curves": _explained(
            "A line is a run. Validation decodes more simply than the final scoring does. Time leaves out the breaks "
            "between restarts. Untick a system to hide it.",
            learning and [legend, learning],
        ),
        "Change": _explained(
            "The step of all weights: grey as the optimizer proposed it, coloured as applied after the caps. Where "
            "no grey shows, they are equal. Of several steps that share a point, the largest is drawn.",
            plots.changes(),
        ),
        "Caps": _explained(
            "The darker a cell, the more of the gradient or of the step was cut off there: pale is up to a tenth, "
            "full colour nearly all. It shows each group's first run, if a bound acted in it; its layers are listed "
            "if their own cap did.",
            plots.caps(),
        ),
        "Utterances": _explained(
            "Those on which two systems differ most. Errors are means over seeds, and each transcript is that of the "
            "run nearest to the mean. Wrong words are marked, and missing ones struck out.",
            [_utterances(pair, report["metric"]) for pair in sections.contrasted_pairs(report)],
        ),
        "Settings": _section(sections.settings(report)),
        "Runs": _section(sections.runs(report)),
    }
    shown = {title: content for title, content in parts.items() if content}
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", "Comparison of runs"),
        tag("style", _style(len(comparison.compared))),
    ]
    body = [
        tag("h1", "Comparison of runs"),
        tag("p", sections.scope(report), class_="quiet"),
        tag("p", headline, class_="headline") if (headline := sections.headline(report)) else None,
        tag("ul", [tag("li", each) for each in report["warnings"]], class_="warnings") if report["warnings"] else None,
        tag("nav", [tag("a", title, href=f"#part{number}") for number, title in enumerate(shown)]),
        [tag("section", tag("h2", title), shown[title], id=f"part{number}") for number, title in enumerate(shown)],
    ]
    return f"<!DOCTYPE html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


def _style(series: int) -> Markup:
    rules = [
        f".s{n}{{color:{_COLOURS[n % len(_COLOURS)]}}}"
        f"section:has(label.s{n} input:not(:checked)) .series.s{n}{{display:none}}"
        f"section:has(label.s{n}:hover) .series:not(.s{n}){{opacity:.1}}"
        for n in range(series)
    ]
    return Markup(resources.files("asr.studies").joinpath("page.css").read_text(encoding="utf-8") + "\n".join(rules))


def _legend(comparison: Comparison) -> Content:
    entries = [
        tag(
            "label", tag("input", type="checkbox", checked=""), tag("span", comparison.name(group)), class_=f"s{number}"
        )
        for number, group in enumerate(comparison.compared)
    ]
    return tag("div", entries, class_="legend")


def _explained(explanation: str, content: Content) -> Content:
    return content and [tag("p", explanation, class_="quiet"), content]


def _section(section: Section, figure: Content = None) -> Content:
    return _explained(section.explanation, [figure, _table(section.table)]) if section.table.rows else None


def _table(table: Table) -> Content:
    def row(kind: str, cells: Sequence[str]) -> Content:
        return tag(
            "tr", [tag(kind, cell, class_=None if table.is_text(n) else "number") for n, cell in enumerate(cells)]
        )

    body = tag("tbody", [row("td", cells) for cells in table.rows])
    return tag("div", tag("table", tag("thead", row("th", table.header)), body), class_="wide")


def _utterances(pair: dict[str, Any], metric: str) -> Content:
    split, gap = (characters, "") if metric == "cer" else (list, " ")
    blocks = []
    for each in pair["utterances"]:
        rows = [
            tag("tr", tag("th", each["id"]), tag("td", " ".join(each["ref"])), tag("th", "Errors", class_="number"))
        ]
        for name, hyp, errors in zip((pair["first"], pair["second"]), each["hyps"], each["errors"], strict=True):
            marked = [
                [said if kind == "C" else tag("del", meant) if kind == "D" else tag("mark", said), gap]
                for meant, said, kind in align(split(each["ref"]), split(hyp))
            ]
            rows.append(tag("tr", tag("td", name), tag("td", marked), tag("td", f"{errors:.1f}", class_="number")))
        blocks.append(tag("tbody", rows))
    summary = tag("summary", f"{pair['first']} and {pair['second']}")
    return tag("details", summary, tag("table", blocks, class_="utterances"))
