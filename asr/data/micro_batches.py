"""Splits a batch into micro-batches for gradient accumulation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

_CELL_SECONDS = 0.010  # cells count frames of this length, whatever the front end's frame shift is


@dataclass(frozen=True)
class MicroBatchSplitter:
    """Keeps micro-batches within limits. An utterance that is over a limit by itself gets a micro-batch of its own.

    A batch or micro-batch is a list of indices into `durations` and `labels`.

    Attributes:
        durations: The seconds of each utterance of the training set.
        labels: The number of tokens in each transcript.
        max_utterances: The most utterances in a micro-batch.
        max_seconds: The most seconds of audio in a micro-batch, padding included.
        max_cells: The most cells of the transducer's lattice in a micro-batch, padding included.
    """

    durations: NDArray
    labels: NDArray
    max_utterances: int | None = None
    max_seconds: float | None = None
    max_cells: float | None = None

    def seconds(self, members: list[int]) -> float:
        """Return the seconds of audio in a micro-batch, once it is padded."""
        return len(members) * float(self.durations[members].max())

    def cells(self, members: list[int]) -> float:
        """Return utterances × 10 ms frames × (labels + 1) for a micro-batch, once it is padded."""
        return self.seconds(members) / _CELL_SECONDS * (int(self.labels[members].max()) + 1)

    def split(self, batch: list[int]) -> list[list[int]]:
        """Split a batch into few micro-batches, longest utterances first. A batch within the limits stays as it is."""
        if self._count_that_fits(np.array(batch), len(batch)) == len(batch):
            return [batch]
        longest_first = np.array(batch)[np.argsort(-self.durations[batch], kind="stable")]
        filled = self._fill(longest_first, len(batch))
        # A small last micro-batch would take nearly as long as a full one.
        evened_out = self._fill(longest_first, math.ceil(len(batch) / len(filled)))
        return evened_out if len(evened_out) == len(filled) else filled

    def largest(self, batches: Iterable[list[int]]) -> list[list[int]]:
        """Return the micro-batch with the most seconds and, if it is another, the one with the most cells."""
        if self.max_utterances or self.max_seconds or self.max_cells:
            micro_batches = [members for batch in batches for members in self.split(batch)]
        else:
            micro_batches = list(batches)
        # These are `seconds` and `cells` for all at once, since an epoch may have very many.
        sizes = np.array(list(map(len, micro_batches)))
        starts = np.cumsum(sizes) - sizes
        indices = np.fromiter(chain.from_iterable(micro_batches), np.int64)
        seconds = sizes * np.maximum.reduceat(self.durations[indices], starts).astype(np.float64)
        cells = seconds / _CELL_SECONDS * (np.maximum.reduceat(self.labels[indices], starts) + 1)
        by_seconds = micro_batches[seconds.argmax()]
        by_cells = micro_batches[cells.argmax()]
        return [by_seconds] if by_cells is by_seconds else [by_seconds, by_cells]

    def _fill(self, waiting: NDArray, most: int) -> list[list[int]]:
        """Cut the utterances, in their order, into micro-batches that are as full as the limits and `most` allow."""
        micro_batches = []
        while len(waiting):
            count = self._count_that_fits(waiting, most)
            micro_batches.append(waiting[:count].tolist())
            waiting = waiting[count:]
        return micro_batches

    def _count_that_fits(self, waiting: NDArray, most: int) -> int:
        """Return how many of the first utterances keep within the limits together: at least 1, and up to `most`."""
        candidates = waiting[: min(most, self.max_utterances or most)]
        seconds = np.maximum.accumulate(self.durations[candidates]) * np.arange(1, len(candidates) + 1)
        cells = seconds / _CELL_SECONDS * (np.maximum.accumulate(self.labels[candidates]) + 1)
        fits = (seconds <= (self.max_seconds or math.inf)) & (cells <= (self.max_cells or math.inf))
        return max(1, int(np.count_nonzero(fits)))
