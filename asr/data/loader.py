"""The passes that this rank takes in each update."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count, islice, tee

import numpy as np
import torch

from asr.data.batch import Batch, SpeechDataset
from asr.data.micro_batches import MicroBatchSplitter
from asr.data.prefetch import prefetch
from asr.data.sampler import BucketSampler


@dataclass(frozen=True)
class MicroBatchLoader:
    """For the updates after step `done`, up to step `total`. Every rank works out the same batches, and takes its
    `share` of each; nothing before `done` is read again."""

    dataset: SpeechDataset
    sampler: BucketSampler
    splitter: MicroBatchSplitter
    share: int
    shares: int
    done: int
    total: int

    def batch_at(self, step: int) -> list[int]:
        epoch, place = divmod(step - 1, len(self.sampler))
        return self.sampler.batches(epoch)[place]

    def deal(self, batch: list[int]) -> list[list[int]]:
        """By length, so that the shares take about as long. A small batch leaves some empty."""
        if self.shares == 1:
            return [batch]
        order = np.array(batch)[np.argsort(-self.splitter.durations[batch], kind="stable")]
        return [order[share :: self.shares].tolist() for share in range(self.shares)]

    def passes_of(self, batch: list[int]) -> tuple[list[list[int]], int]:
        """This rank's passes, and how many of them count.

        FSDP hangs unless all ranks take equally many, so the batch's shortest utterance fills up the rest.
        """
        by_share = [self.splitter.split(members) if members else [] for members in self.deal(batch)]
        own, shortest = by_share[self.share], batch[self.splitter.durations[batch].argmin()]
        return own + [[shortest]] * (max(map(len, by_share)) - len(own)), len(own)

    @cached_property
    def largest(self) -> list[list[int]]:
        """The largest passes of any rank in the coming epoch."""
        coming = islice(self._batches(), len(self.sampler))
        return self.splitter.largest(members for batch in coming for members in self.deal(batch) if members)

    def updates(self, device: torch.device, workers: int) -> Generator[Iterator[Batch], None, None]:
        """A pass that only fills up has no ids. One loader serves all updates, so it reads ahead across epochs."""
        plan, ahead = tee(map(self.passes_of, self._batches()))
        wanted = chain.from_iterable(passes for passes, _ in ahead)
        if workers:
            loaded = prefetch(self.dataset, wanted, device, workers, self.largest[0])
        else:
            loaded = self.dataset.load(wanted, device)
        with closing(loaded):
            for passes, counted in plan:
                fillers = (replace(batch, ids=[]) for batch in islice(loaded, len(passes) - counted))
                yield chain(islice(loaded, counted), fillers)

    def _batches(self) -> Iterator[list[int]]:
        epoch, place = divmod(self.done, len(self.sampler))
        batches = chain.from_iterable(map(self.sampler.batches, count(epoch)))
        return islice(batches, place, place + self.total - self.done)
