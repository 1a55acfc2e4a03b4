"""Which utterances form each batch. An epoch's list follows from (seed, epoch) alone."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from asr.seeds import derive_seed

_FEWEST_BATCHES = 2  # a bucket of one batch would give the same batch every epoch


class BucketSampler:
    """Utterances of similar length share a bucket and are dealt anew into its batches each epoch.

    Every epoch has each utterance once, and the same number of batches. A batch holds `batch_size`
    utterances or, without that, as many as fit into `batch_seconds`, padding included.
    """

    def __init__(
        self,
        durations: Sequence[float] | NDArray,
        seed: int,
        buckets: int,
        batch_seconds: float,
        batch_size: int | None = None,
    ) -> None:
        self._seed = seed
        seconds = np.asarray(durations, dtype=np.float64)
        order = np.argsort(seconds, kind="stable")
        share = -(-len(order) // buckets)
        self._buckets: list[tuple[NDArray, int]] = []
        # From the long end, in whole batches: only the bucket of the shortest can leave a partial batch.
        stop = len(order)
        while stop:
            size = batch_size or max(1, int(batch_seconds / max(seconds[order[stop - 1]], 1e-3)))
            start = stop - size * max(_FEWEST_BATCHES, round(share / size))
            if start < _FEWEST_BATCHES * size or (batch_size and len(self._buckets) + 1 == buckets):
                start = 0
            self._buckets.append((order[start:stop], size))
            stop = start

    def __len__(self) -> int:
        return sum(-(-len(members) // size) for members, size in self._buckets)

    def batches(self, epoch: int) -> list[list[int]]:
        generator = np.random.default_rng(derive_seed(self._seed, "batches", epoch))
        batches = []
        for members, size in self._buckets:
            dealt = generator.permutation(members).tolist()
            batches += [dealt[start : start + size] for start in range(0, len(dealt), size)]
        return [batches[index] for index in generator.permutation(len(batches))]


def evaluation_batches(durations: Sequence[float], batch_seconds: float) -> list[list[int]]:
    """Each utterance once, longest first."""
    order, batches, start = sorted(range(len(durations)), key=durations.__getitem__, reverse=True), [], 0
    while start < len(order):
        size = max(1, int(batch_seconds / max(durations[order[start]], 0.1)))
        batches.append(order[start : start + size])
        start += size
    return batches
