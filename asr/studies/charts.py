"""Line charts, interval charts and heat maps, drawn by matplotlib for the report's page. Sizes are in CSS pixels."""

import itertools
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from asr.studies.inline_svg import INK, QUIET, RULE, SERIES, TINT, InlineSvg
from asr.studies.text_tables import printable

FULL_WIDTH = 1070
_X_AXIS_HEIGHT = 38
_RIGHT_MARGIN = 14
_MOST_DOTS = 16  # a line with at most this many points gets a dot on each
_WIDEST_NAME = 480

_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # text stays text, so the browser's fonts draw every script, and a name can be copied
    "svg.hashsalt": "asr",  # the same runs give the same page
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "font.family": "DejaVu Sans",  # only for measuring; it is wider than the fonts of the page
    "font.size": 11,
    "text.color": QUIET,
    "axes.labelcolor": QUIET,
    "axes.facecolor": "none",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "grid.linewidth": 1,
    "lines.solid_capstyle": "butt",
    "xtick.labelcolor": QUIET,
    "ytick.labelcolor": QUIET,
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.major.pad": 2,
    "ytick.major.pad": 1,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}


@dataclass(frozen=True)
class Line:
    """One line of a line chart. A value that is not finite leaves a gap."""

    x: NDArray
    y: NDArray
    css_class: str
    title: str
    ring: int | None = None  # the index of a point to draw a ring around
    crosses: Sequence[float] = ()  # places along x to mark with a cross at the top of the chart


@dataclass(frozen=True)
class Bar:
    """One row of an interval chart: a mean, its interval, and optionally a dot for each run."""

    label: str
    low: float
    mean: float
    high: float
    css_class: str
    dots: Sequence[float] = ()


@contextmanager
def _report_style() -> Iterator[None]:
    """Draw in the report's style, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, so it does not matter that matplotlib's own font lacks a script.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


@_report_style()
def line_chart(lines: Sequence[Line], x_label: str, y_label: str, log_x: bool = False, width: int = 350) -> Markup:
    """Draw lines on a logarithmic y axis, so that the large values early in training do not flatten the late ones."""
    picture, axes = _new_chart(width, 180 + width // 8, x_label, left=60, top=10)
    axes.set_ylabel(y_label)
    axes.yaxis.set_label_coords(-46 / axes.bbox.width, 0.5)
    _fit_axis(axes, axes.xaxis, np.concatenate([[*line.x, *line.crosses] for line in lines]), log_x)
    _fit_axis(axes, axes.yaxis, np.concatenate([line.y for line in lines]), log=True)
    for line in lines:
        _draw_line(picture, axes, line)
    return picture.render(f"{y_label} against {x_label}")


def _draw_line(picture: InlineSvg, axes: Axes, line: Line) -> None:
    css_class = f"series {line.css_class}"
    finite = np.isfinite(line.x) & np.isfinite(line.y)
    # A logarithmic axis has no place for 0, such as a WER of 0, so that is drawn at the lower edge.
    x = np.maximum(line.x, axes.get_xlim()[0])
    y = np.where(finite, np.maximum(line.y, axes.get_ylim()[0]), np.nan)
    (curve,) = axes.plot(x, y, color=SERIES, linewidth=1.2)
    dot_titles = []
    if len(x) <= _MOST_DOTS:
        curve.set(marker="o", markersize=4.4, markeredgewidth=0)
        points = zip(line.x[finite], line.y[finite], strict=True)
        dot_titles = [f"{line.title}: {value:.4g} at {place:.4g}" for place, value in points]
    picture.describe(curve, f"{css_class} curve", line.title, dot_titles)
    if line.ring is not None:
        (ring,) = axes.plot(x[line.ring], y[line.ring], "o", color=SERIES, fillstyle="none")
        ring.set(markersize=13, markeredgewidth=1.5)
        picture.describe(ring, f"{css_class} ring", line.title)
    if line.crosses:
        top_edge = np.full(len(line.crosses), axes.get_ylim()[1])
        (crosses,) = axes.plot(line.crosses, top_edge, "x", color=SERIES, markersize=8, markeredgewidth=2)
        picture.describe(crosses, f"{css_class} crosses", line.title)


@_report_style()
def interval_chart(bars: Sequence[Bar], x_label: str, with_zero: bool = False) -> Markup:
    """Draw one named row for each bar. `with_zero` adds a vertical line at 0."""
    picture, axes, edges = _chart_with_rows([bar.label for bar in bars], x_label, font_size=12, gap=10, colour=INK)
    values = [value for bar in bars for value in (bar.low, bar.high, *bar.dots)]
    if with_zero:
        values.append(0)
        axes.axvline(0, color=INK, linewidth=1)
    _fit_axis(axes, axes.xaxis, np.array(values), log=False)
    for bar, (top, bottom) in zip(bars, itertools.pairwise(edges), strict=True):
        y = (top + bottom) / 2
        artists = axes.plot([bar.low, bar.high], [y, y], color=SERIES, linewidth=9, alpha=0.28)
        artists += axes.plot([bar.mean, bar.mean], [y - 7, y + 7], color=SERIES, linewidth=2.5)
        if bar.dots:
            artists += axes.plot(bar.dots, [y] * len(bar.dots), "o", color=SERIES, markersize=5, markeredgewidth=0)
        title = f"{bar.label}: {bar.mean:.2f} [{bar.low:.2f}, {bar.high:.2f}]"
        for artist in artists:
            picture.describe(artist, f"bar {bar.css_class}", title)
    return picture.render(x_label)


@_report_style()
def heat_map(names: Sequence[str], fractions: NDArray, last_step: int) -> Markup:
    """Draw how much was cut off. `fractions`, from 0 to 1, has a row for each name and a column for a span of steps."""
    picture, axes, edges = _chart_with_rows(names, "Step", font_size=9.5, gap=0, colour=QUIET)
    axes.set(facecolor=TINT, xlim=(0, max(last_step, 1)))
    _set_linear_ticks(axes.xaxis)
    steps_per_column = last_step / fractions.shape[1]
    corners = []
    opacities = []
    titles = []
    for name, row, (top, bottom) in zip(names, fractions, itertools.pairwise(edges), strict=True):
        # Neighbouring cells of one shade become one rectangle, which keeps the page small.
        left = 0.0
        for tenths, cells in itertools.groupby(np.ceil(10 * row).tolist()):
            right = left + len(list(cells)) * steps_per_column
            if tenths > 0:
                corners.append([(left, top + 1), (right, top + 1), (right, bottom), (left, bottom)])
                opacities.append(min(1, 0.15 + 0.085 * tenths))
                titles.append(f"{name}: up to {tenths / 10:.0%} cut")
            left = right
    if corners:
        rectangles = PolyCollection(corners, facecolors=SERIES, linewidths=0, alpha=np.array(opacities))
        axes.add_collection(rectangles, autolim=False)
        picture.describe(rectangles, "heat", shape_titles=titles)
    return picture.render("The fraction that each clip or cap cut off, by layer and step")


def _new_chart(width: float, plot_height: float, x_label: str, left: float, top: float) -> tuple[InlineSvg, Axes]:
    """Make a figure whose plotting area is `plot_height` high, with margins of `left` and `top` pixels."""
    height = top + plot_height + _X_AXIS_HEIGHT
    picture = InlineSvg(width, height)
    plot_width = width - left - _RIGHT_MARGIN
    axes = picture.figure.add_axes((left / width, _X_AXIS_HEIGHT / height, plot_width / width, plot_height / height))
    axes.set_xlabel(x_label)
    axes.xaxis.set_label_coords(0.5, -22 / plot_height)
    return picture, axes


def _chart_with_rows(
    names: Sequence[str], x_label: str, font_size: float, gap: float, colour: str
) -> tuple[InlineSvg, Axes, list[float]]:
    """Make a chart with a row for each name. Its y axis counts pixels from the top; the list has the rows' edges."""
    line_height = font_size + 2
    wrapped_names = [_wrap(printable(name), font_size) for name in names]
    edges = [0.0, *itertools.accumulate(gap + line_height * len(lines) for lines in wrapped_names)]
    left = 20 + max(_text_width(line, font_size) for lines in wrapped_names for line in lines)
    picture, axes = _new_chart(FULL_WIDTH, edges[-1] + 1, x_label, left, top=2)
    axes.set(ylim=(edges[-1] + 1, 0), yticks=[])
    # Each line is a text of its own, because matplotlib lets the browser align only texts of one line.
    for top, lines in zip(edges, wrapped_names, strict=False):
        for number, line in enumerate(lines):
            baseline = top + gap / 2 + number * line_height + font_size
            text = axes.text(-10 / axes.bbox.width, baseline, line, transform=axes.get_yaxis_transform())
            text.set(horizontalalignment="right", fontsize=font_size, color=colour)
            picture.describe(text, "name")
    return picture, axes, edges


def _wrap(name: str, font_size: float) -> list[str]:
    """Break a long name into lines. It is never shortened, since two long names may differ only at their ends."""
    width = _text_width(name, font_size)
    if width <= _WIDEST_NAME:
        return [name]
    return textwrap.wrap(name, max(1, int(len(name) * _WIDEST_NAME / width)), break_on_hyphens=False) or [""]


def _text_width(text: str, font_size: float) -> float:
    return float(text_to_path.get_text_width_height_descent(text, FontProperties(size=font_size), ismath=False)[0])


def _fit_axis(axes: Axes, axis: Axis, values: NDArray, log: bool) -> None:
    """Set an axis's scale, limits and ticks. It is linear, despite `log`, if a value is negative or none positive."""
    name = "x" if axis is axes.xaxis else "y"
    values = values[np.isfinite(values)]
    if not (log and (values > 0).any() and (values >= 0).all()):
        axes.set(**{f"{name}lim": _padded_range(values)})
        _set_linear_ticks(axis)
        return
    low, high = _padded_range(np.log10(values[values > 0]))
    axes.set(**{f"{name}scale": "log"})
    axes.set(**{f"{name}lim": (10**low, 10**high)})
    axis.set_minor_locator(NullLocator())
    # Powers of ten alone would leave a narrow range with one tick or none, so the narrower it is, the more lie between.
    _set_linear_ticks(axis)
    decades = high - low
    if decades > 3:
        axis.set_major_locator(LogLocator(numticks=8))
    elif decades > 1.3:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=12))
    elif decades > 0.6:
        axis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7), numticks=12))


def _padded_range(values: NDArray) -> tuple[float, float]:
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    margin = 0.05 * (high - low) or 0.5
    return low - margin, high + margin


def _set_linear_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(7, steps=(1, 2, 5, 10)))
    axis.set_major_formatter(_tick_label)


def _tick_label(value: float, _position: float) -> str:
    if 1e6 <= abs(value) < 1e10:
        return f"{value / 1e6:.4g}M"
    if 1e3 <= abs(value) < 1e6:
        return f"{value / 1e3:.4g}k"
    return f"{value:.4g}"
