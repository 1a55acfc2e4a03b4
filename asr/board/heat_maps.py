"""Heat maps of layer by step, in which a single step stays visible however long the run is."""

import importlib
import io
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_COLUMNS = 256  # few enough for each to keep a pixel when TensorBoard shrinks the picture
_DPI = 100
# These are in pixels.
_PLOT_WIDTH = 2 * _COLUMNS
_PLOT_HEIGHT = 640  # which only a model with hundreds of layers exceeds
_THINNEST_ROW = 3
_LABEL_HEIGHT = 13
_LETTER_WIDTH = 6.5
_TOP, _RIGHT, _BOTTOM = 56, 92, 48


class LayerHistory:
    """The largest value of each layer in each span of steps. Spans double as the run grows, so the size is fixed.

    Attributes:
        span: The number of steps in a column.
        last_step: The latest step that has been added.
    """

    def __init__(self, layers: int) -> None:
        self.span = 1
        self.last_step = 0
        self._table = np.full((_COLUMNS, layers), np.nan, np.float32)

    @property
    def columns(self) -> NDArray:
        """The table (columns, layers) up to the latest step. A column is NaN if none of its steps was added."""
        return self._table[: math.ceil(self.last_step / self.span)]

    def add(self, steps: Sequence[int], values: NDArray) -> None:
        """Enter `values`, which has a row for each step and a column for each layer."""
        self.last_step = steps[-1]
        while self.last_step > _COLUMNS * self.span:
            merged = np.fmax(self._table[0::2], self._table[1::2])
            self._table = np.concatenate([merged, np.full_like(merged, np.nan)])
            self.span *= 2
        columns = (np.array(steps) - 1).clip(min=0) // self.span  # a user's loop may have a step 0, which joins step 1
        np.fmax.at(self._table, columns, values)

    def state_dict(self) -> dict[str, Any]:
        return {"span": self.span, "last_step": self.last_step, "table": torch.tensor(self._table)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.span = state["span"]
        self.last_step = state["last_step"]
        self._table = state["table"].numpy().copy()


def draw_relative_change(history: LayerHistory, layers: Sequence[str], marked_steps: Sequence[int]) -> bytes:
    """Return a PNG picture of each layer's change divided by the norm of its weights."""
    values = history.columns
    usable = values[np.isfinite(values) & (values > 0)]
    # The extremes come from the first steps of layers that start at 0, and would leave few colours for all the rest.
    low, high = np.quantile(usable, [0.02, 0.995]).tolist() if usable.size else (1e-3, 1e-2)
    low = min(low, high / 10)
    title = "Relative change of each layer" + _pooling("largest", history.span)
    return _draw(values.clip(low, high), history, layers, marked_steps, title, "viridis", low, high)


def draw_caps(history: LayerHistory, layers: Sequence[str], marked_steps: Sequence[int]) -> bytes:
    """Return a PNG picture of the caps' factors. `history` holds their reciprocals, so that it keeps the smallest."""
    factors = 1 / history.columns
    low = max(float(np.fmin.reduce(factors, None, initial=0.1)), 1e-6)
    title = "Factor of each cap, or white where it did not act" + _pooling("smallest", history.span)
    # A cap that hardly acted must still stand out, so 1 lies above the scale, which ends in a strong colour.
    shown = np.where(factors >= 1, 2, factors.clip(min=low))
    return _draw(shown, history, layers, marked_steps, title, "plasma", low, 1)


def _pooling(extreme: str, span: int) -> str:
    return f": the {extreme} in each {span} steps" if span > 1 else ""


def _import_matplotlib() -> None:
    """Import matplotlib, which takes a while and is left to the rank that draws."""
    # A notebook passes its plotting back end to the commands that it runs. None is needed here, and matplotlib refuses
    # to be imported if that one is not installed beside it.
    back_end = os.environ.pop("MPLBACKEND", None)
    importlib.import_module("matplotlib")
    if back_end is not None:
        os.environ["MPLBACKEND"] = back_end


def _draw(
    values: NDArray,
    history: LayerHistory,
    layers: Sequence[str],
    marked_steps: Sequence[int],
    title: str,
    colours: str,
    low: float,
    high: float,
) -> bytes:
    """Draw `values` on a logarithmic scale from `low` to `high`, with white above it and grey for NaN."""
    _import_matplotlib()
    from matplotlib import colormaps, style
    from matplotlib.colors import ListedColormap, LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    row_height = min(max(_PLOT_HEIGHT // len(layers), _THINNEST_ROW), _LABEL_HEIGHT)
    plot_height = max(row_height * len(layers), 8 * _LABEL_HEIGHT)
    left = 16 + round(_LETTER_WIDTH * max(map(len, layers)))
    width = left + _PLOT_WIDTH + _RIGHT
    height = _BOTTOM + plot_height + _TOP
    palette = colormaps[colours](np.linspace(0, 0.85 if colours == "plasma" else 1, 64))
    colour_map = ListedColormap(palette).with_extremes(over="white", bad="lightgrey")

    with style.context("default"):  # a user's own style could crop the picture, or ask for LaTeX
        # The layout is in whole pixels, so that resampling can lose no column.
        figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
        axes = figure.add_axes((left / width, _BOTTOM / height, _PLOT_WIDTH / width, plot_height / height))
        bar = figure.add_axes(((left + _PLOT_WIDTH + 12) / width, _BOTTOM / height, 14 / width, plot_height / height))
        extent = 0.5, len(values) * history.span + 0.5, len(layers) - 0.5, -0.5
        norm = LogNorm(low, high)
        image = axes.imshow(values.T, colour_map, norm, aspect="auto", interpolation="nearest", extent=extent)
        axes.spines[:].set_position(("outward", 2))  # or they would hide the first and the last column
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.ticklabel_format(axis="x", style="plain")
        axes.set_xlabel("step")
        axes.set_yticks([])
        beside_rows = axes.get_yaxis_transform()
        for row in range(0, len(layers), math.ceil(_LABEL_HEIGHT / row_height)):  # much quicker than as ticks
            axes.text(-0.008, row, layers[row], transform=beside_rows, ha="right", va="center", size=8)
        above_columns = axes.get_xaxis_transform()
        for step in marked_steps:
            axes.text(step, 1, f"{step}\n▼", transform=above_columns, ha="center", va="bottom", size=9, color="red")
        figure.text(0.5, 1 - 6 / height, title, ha="center", va="top", size=11)
        ticks = LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,))
        figure.colorbar(image, bar, ticks=ticks, format="{x:g}")
        bar.yaxis.set_minor_locator(NullLocator())
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
    return picture.getvalue()
