"""Splitting an update's utterances into the passes whose gradients add up to it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from asr.features.fbank import FRAME_SHIFT


@dataclass(frozen=True)
class MicroBatchSplitter:
    """A pass's seconds and cells include padding. An utterance that is over a limit by itself gets its own pass."""

    durations: NDArray
    labels: NDArray  # of each transcript
    max_utterances: int | None = None
    max_seconds: float | None = None
    max_cells: float | None = None

    def seconds(self, members: list[int]) -> float:
        return len(members) * float(self.durations[members].max())

    def cells(self, members: list[int]) -> float:
        """Feature frames × (labels + 1), over all utterances."""
        return self.seconds(members) / FRAME_SHIFT * (int(self.labels[members].max()) + 1)

    def split(self, batch: list[int]) -> list[list[int]]:
        """As few passes as will do, longest utterances first. A batch within the limits stays as it is."""
        if self._fitting(np.array(batch), len(batch)) == len(batch):
            return [batch]
        order = np.array(batch)[np.argsort(-self.durations[batch], kind="stable")]
        passes = self._fill(order, len(order))
        # A small last pass would take nearly as long as a full one.
        even = self._fill(order, math.ceil(len(order) / len(passes)))
        return even if len(even) == len(passes) else passes

    def largest(self, batches: Iterable[list[int]]) -> list[list[int]]:
        """The passes with the most seconds and with the most cells: one of them needs the most memory."""
        passes = [members for batch in batches for members in self.split(batch)]
        by_seconds, by_cells = max(passes, key=self.seconds), max(passes, key=self.cells)
        return [by_seconds] if by_cells is by_seconds else [by_seconds, by_cells]

    def _fill(self, order: NDArray, size: int) -> list[list[int]]:
        passes = []
        while len(order):
            count = self._fitting(order, size)
            passes.append(order[:count].tolist())
            order = order[count:]
        return passes

    def _fitting(self, order: NDArray, size: int) -> int:
        """How many of the first utterances, up to `size`, keep within the limits."""
        order = order[: min(size, self.max_utterances or size)]
        seconds = np.maximum.accumulate(self.durations[order]) * np.arange(1, len(order) + 1)
        cells = seconds / FRAME_SHIFT * (np.maximum.accumulate(self.labels[order]) + 1)
        return max(
            1, int(((seconds <= (self.max_seconds or math.inf)) & (cells <= (self.max_cells or math.inf))).sum())
        )
