"""The sampler for a training set that lies in shards, or whose corpora have weights."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.data.mixing import Rotation
from asr.data.reading_order import NO_SHARD
from asr.data.sampler import FEWEST_BATCHES, BucketSampler
from asr.seeds import derive_seed

SHARDS_AT_ONCE = 4


class _Window(NamedTuple):
    places: NDArray  # in an epoch
    sampler: BucketSampler  # whose indices are into `places`


class ShardSampler:
    """Goes through an epoch one window at a time. A window holds a few shards, and its share of every corpus.

    The seed decides which shards share a window. Each epoch has the windows in a new order, and a `BucketSampler`
    shuffles each into new batches. So every epoch has the same number of batches, and they follow from the seed and
    the epoch alone.

    Args:
        durations: The seconds of each utterance.
        shards: The number of each utterance's shard, or `NO_SHARD`.
        sources: The number of each utterance's corpus.
        repeats: How often an epoch goes through each corpus.
        seed: The run's seed.
        shards_at_once: The number of shards of each corpus in a window. It may reach into one more at each end.
        buckets: This and the remaining arguments are those of each window's `BucketSampler`.
    """

    def __init__(
        self,
        durations: NDArray,
        shards: NDArray,
        sources: NDArray,
        repeats: Sequence[float],
        seed: int,
        shards_at_once: int,
        buckets: int,
        batch_seconds: float,
        batch_size: int | None = None,
        last_batch: str = "keep",
    ) -> None:
        self._seed = seed
        generator = np.random.default_rng(derive_seed(seed, "windows"))
        queues = []
        for source, times in enumerate(repeats):
            members = np.flatnonzero(sources == source)
            members = members[np.argsort(durations[members], kind="stable")]
            queues += _queues(members, shards[members], times, generator)
        self._rotations = [rotation for queue in queues for rotation in queue]
        planned = durations[self._gathered(Rotation.longest)]
        batches = len(planned) / batch_size if batch_size else planned.sum() / batch_seconds
        wanted = math.ceil(max(map(len, queues)) / shards_at_once)
        count = max(1, min(wanted, int(batches / FEWEST_BATCHES)))
        moments = np.concatenate([_moments(queue, generator) for queue in queues])
        self._windows = []
        for number, places in enumerate(_cut_into_windows(moments, count, batch_size or 1)):
            own_seed = derive_seed(seed, "window", number)
            sampler = BucketSampler(planned[places], own_seed, buckets, batch_seconds, batch_size, last_batch)
            self._windows.append(_Window(places, sampler))
        self._length = sum(len(window.sampler) for window in self._windows)

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return self._length

    @property
    def samples(self) -> int:
        """The number of utterances in one epoch, repeats included."""
        return sum(window.sampler.samples for window in self._windows)

    @property
    def drawn(self) -> int:
        """The number of utterances in one epoch, before a partial batch is padded or dropped."""
        return sum(window.sampler.drawn for window in self._windows)

    @property
    def windows(self) -> int:
        """The number of windows in an epoch."""
        return len(self._windows)

    def utterances(self, epoch: int) -> NDArray:
        """Return the utterances that an epoch draws, before a partial batch is padded or dropped."""
        return self._gathered(lambda rotation: rotation.in_epoch(epoch))

    def batches(self, epoch: int) -> list[list[int]]:
        """Return the batches of an epoch, as lists of indices into `durations`. Epochs count from 0 here."""
        utterances = self.utterances(epoch)
        generator = np.random.default_rng(derive_seed(self._seed, "order of windows", epoch))
        batches = []
        for number in generator.permutation(len(self._windows)):
            places, sampler = self._windows[number]
            own = utterances[places].tolist()
            batches += [[own[index] for index in batch] for batch in sampler.batches(epoch)]
        return batches

    def _gathered(self, of_rotation: Callable[[Rotation], NDArray]) -> NDArray:
        return np.concatenate([of_rotation(rotation) for rotation in self._rotations])


def _queues(members: NDArray, shards: NDArray, repeats: float, generator: np.random.Generator) -> list[list[Rotation]]:
    """Line up one corpus, whose `members` are sorted by length: once for its files, and once for its shards.

    A shard that an epoch goes through more than once is in the queue several times, far apart.
    """
    queues = []
    in_files = members[shards == NO_SHARD]
    if len(in_files):
        queues.append([Rotation(in_files, max(1, round(repeats * len(in_files))))])
    by_shard = np.argsort(shards, kind="stable")[len(in_files) :]
    if len(by_shard):
        groups = np.split(members[by_shard], np.flatnonzero(np.diff(shards[by_shard])) + 1)
        # Rounding the running sum keeps the errors of many small shards from adding up.
        ends = np.floor(np.cumsum([0, *map(len, groups)]) * repeats + 0.5)
        places = np.maximum(np.diff(ends), 1).astype(int).tolist()
        passes = math.ceil(repeats)
        turns = [(index, part) for part in range(passes) for index in generator.permutation(len(groups))]
        rotations = (Rotation(groups[index], places[index], part, passes) for index, part in turns)
        queues.append([rotation for rotation in rotations if len(rotation.own_places)])
    return queues


def _moments(queue: list[Rotation], generator: np.random.Generator) -> NDArray:
    """Give each place of a queue a moment between 0 and 1. Its rotations follow each other, and each is shuffled."""
    sizes = [len(rotation.own_places) for rotation in queue]
    within = [(generator.permutation(size) + 0.5) / size for size in sizes]
    return np.concatenate([(number + shares) / len(queue) for number, shares in enumerate(within)])


def _cut_into_windows(moments: NDArray, count: int, batch_size: int) -> list[NDArray]:
    """Cut the places at evenly spaced moments, in whole batches, so that only the last window has a partial one."""
    order = np.argsort(moments, kind="stable")
    ends = np.searchsorted(moments[order], np.arange(1, count) / count)
    windows = np.split(order, np.round(ends / batch_size).astype(int) * batch_size)
    return [places for places in windows if len(places)]
