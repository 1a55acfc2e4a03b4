"""Fills the template of report.html, which is one file that runs no script and loads nothing."""

from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from asr.scoring import align
from asr.scoring.tokens import characters
from asr.studies import sections
from asr.studies.comparison import Comparison
from asr.studies.plots import Plots
from asr.studies.report import Report
from asr.studies.text_tables import printable


def for_browser(comparison: Comparison, report: Report) -> str:
    """Return the text of report.html."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("asr.studies", "."),
        autoescape=True,
        finalize=_spell_out_control_characters,
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        sections=sections,
        plots=Plots(comparison),
        legend_names=[comparison.name(group) for group in comparison.compared],
        align=_align_characters if report["metric"] == "cer" else align,
    )


def _spell_out_control_characters(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _align_characters(ref: Sequence[str], hyp: Sequence[str]) -> list[tuple[str, str, str]]:
    return align(characters(ref), characters(hyp))
