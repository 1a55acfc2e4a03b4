"""Decides which utterances form each batch. An epoch's batches follow from the seed and the epoch alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from asr.seeds import derive_seed

FEWEST_BATCHES = 2  # a bucket of one batch would give the same batch every epoch


class Sampler(Protocol):
    """What the trainer needs of a sampler. Every epoch has the same number of batches, which is its length."""

    def __len__(self) -> int: ...

    @property
    def samples(self) -> int: ...

    @property
    def drawn(self) -> int: ...

    def batches(self, epoch: int) -> list[list[int]]: ...


class _Bucket(NamedTuple):
    members: NDArray
    batch_size: int
    samples: int  # in one epoch, repeats included


class BucketSampler:
    """Puts utterances of similar length into a bucket, and shuffles each bucket into new batches every epoch.

    A batch holds `batch_size` utterances or, without that, as many as fit into `batch_seconds`, padding included.
    Every epoch has the same number of batches, of which at most one is partial. `last_batch` says what becomes of that
    one: "keep" leaves it as it is, "pad" fills it with repeats from its bucket, and "drop" leaves it out.
    """

    def __init__(
        self,
        durations: Sequence[float] | NDArray,
        seed: int,
        buckets: int,
        batch_seconds: float,
        batch_size: int | None = None,
        last_batch: str = "keep",
    ) -> None:
        self._seed = seed
        self._buckets: list[_Bucket] = []
        seconds = np.asarray(durations, dtype=np.float64)
        shortest_first = np.argsort(seconds, kind="stable")
        even_bucket_size = math.ceil(len(seconds) / buckets)
        # Buckets are cut from the long end, in whole batches, so only that of the shortest can have a partial batch.
        stop = len(seconds)
        while stop:
            longest = max(seconds[shortest_first[stop - 1]], 1e-3)
            size = batch_size or max(1, int(batch_seconds / longest))
            start = stop - size * max(FEWEST_BATCHES, round(even_bucket_size / size))
            too_few_left = start < FEWEST_BATCHES * size
            is_last_bucket = bool(batch_size) and len(self._buckets) + 1 == buckets
            if too_few_left or is_last_bucket:
                start = 0
            count = stop - start
            samples = {"keep": count, "pad": count + -count % size, "drop": count - count % size}[last_batch]
            self._buckets.append(_Bucket(shortest_first[start:stop], size, samples))
            stop = start

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return sum(math.ceil(bucket.samples / bucket.batch_size) for bucket in self._buckets)

    @property
    def samples(self) -> int:
        """The number of utterances in one epoch, repeats included."""
        return sum(bucket.samples for bucket in self._buckets)

    @property
    def drawn(self) -> int:
        """The number of utterances in one epoch, before a partial batch is padded or dropped."""
        return sum(len(bucket.members) for bucket in self._buckets)

    def batches(self, epoch: int) -> list[list[int]]:
        """Return the batches of an epoch, as lists of indices into `durations`. Epochs count from 0 here."""
        generator = np.random.default_rng(derive_seed(self._seed, "batches", epoch))
        batches = []
        for members, batch_size, samples in self._buckets:
            shuffled = np.resize(generator.permutation(members), samples).tolist()
            batches += [shuffled[start : start + batch_size] for start in range(0, samples, batch_size)]
        return [batches[index] for index in generator.permutation(len(batches))]


def evaluation_batches(durations: Sequence[float], batch_seconds: float) -> list[list[int]]:
    """Return batches of up to `batch_seconds` that hold each utterance once, longest first."""
    longest_first = sorted(range(len(durations)), key=durations.__getitem__, reverse=True)
    batches = []
    start = 0
    while start < len(longest_first):
        size = max(1, int(batch_seconds / max(durations[longest_first[start]], 0.1)))
        batches.append(longest_first[start : start + size])
        start += size
    return batches
