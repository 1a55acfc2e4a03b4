"""Remembers the largest steps of a run, with the utterances that they were taken on."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from asr.optim.report import StepReport

_KEPT = 10
_RECENT_STEPS = 20


class LargeStep(NamedTuple):
    """One step's figures.

    Attributes:
        step: The step's number.
        proposed: The norm of the change before any cap.
        applied: The norm of the change after the caps.
        grad_norm: The norm of the gradient before clipping.
        jump: That norm divided by its median over the steps just before, or 0 while there are too few of them.
        loss: The training loss, if it is known.
        layer: The layer with the largest proposed change.
        ids: The utterances of all ranks.
    """

    step: int
    proposed: float
    applied: float
    grad_norm: float
    jump: float
    loss: float | None
    layer: str
    ids: list[str]


class LargestSteps:
    """Two rankings of the steps so far, each with the largest first.

    Attributes:
        by_change: The steps with the largest proposed change.
        by_jump: The steps whose gradient stood out most from those before it. This finds a bad batch even where a low
            learning rate, clipping or Adam keeps its change small.
    """

    def __init__(self) -> None:
        self.by_change: list[LargeStep] = []
        self.by_jump: list[LargeStep] = []
        self._recent_norms: deque[float] = deque(maxlen=_RECENT_STEPS)

    def add(
        self, steps: Sequence[int], reports: StepReport, losses: Sequence[float | None], ids: Sequence[list[str]]
    ) -> None:
        """Rank these steps. Skipped ones are left out, since they have no size, and a warning names them."""
        columns = (
            steps,
            reports.skipped.tolist(),
            reports.proposed_change.tolist(),
            reports.change.tolist(),
            reports.grad_norm.tolist(),
            losses,
            reports.layer_proposed_change.argmax(1).tolist(),
            ids,
        )
        new = []
        for step, skipped, proposed, applied, grad_norm, loss, layer, names in zip(*columns, strict=True):
            if not skipped:
                jump = self._jump(grad_norm)
                new.append(LargeStep(step, proposed, applied, grad_norm, jump, loss, reports.layer_names[layer], names))
                self._recent_norms.append(grad_norm)
        self.by_change = _largest([*self.by_change, *new], "proposed")
        self.by_jump = _largest([*self.by_jump, *new], "jump")

    def _jump(self, grad_norm: float) -> float:
        usual = statistics.median(self._recent_norms) if len(self._recent_norms) == _RECENT_STEPS else 0
        return grad_norm / usual if usual else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "by_change": [entry._asdict() for entry in self.by_change],
            "by_jump": [entry._asdict() for entry in self.by_jump],
            "recent_norms": list(self._recent_norms),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.by_change = [LargeStep(**entry) for entry in state["by_change"]]
        self.by_jump = [LargeStep(**entry) for entry in state["by_jump"]]
        self._recent_norms = deque(state["recent_norms"], _RECENT_STEPS)


def _largest(entries: list[LargeStep], field: str) -> list[LargeStep]:
    """Return the entries in which `field` is largest, without those in which it is 0. NaN counts as infinite."""

    def size(entry: LargeStep) -> float:
        value: float = getattr(entry, field)
        return math.inf if math.isnan(value) else value

    return sorted(filter(size, entries), key=size, reverse=True)[:_KEPT]


def as_table(entries: Sequence[LargeStep]) -> list[Sequence[str]]:
    """Return a row of headings, and a row of text for each entry. A column without any value is left out."""
    headings = "Step", "Proposed change", "Applied change", "Gradient norm", "Loss", "Largest in", "Utterances"
    rows = [
        (
            str(entry.step),
            f"{entry.proposed:.3g}",
            f"{entry.applied:.3g}",
            f"{entry.grad_norm:.3g}" + (f" ({entry.jump:.1f} × usual)" if entry.jump else ""),
            "" if entry.loss is None else f"{entry.loss:.3g}",
            entry.layer,
            ", ".join(entry.ids),
        )
        for entry in entries
    ]
    filled = [any(column) for column in zip(*rows, strict=True)]
    return [list(compress(row, filled)) for row in (headings, *rows)]
