"""The data loader of training, which gives one data-parallel rank its micro-batches for each step."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count, islice, tee
from typing import NamedTuple

import numpy as np
import torch

from asr.data.batch import Batch, SpeechDataset
from asr.data.micro_batches import MicroBatchSplitter
from asr.data.sampler import Sampler
from asr.data.workers import load_in_workers


class StepPlan(NamedTuple):
    """One rank's work in one step, as lists of indices into the training set.

    FSDP hangs unless all ranks run equally many micro-batches. So a rank that has fewer than another runs `fillers`
    after its own, each of which holds only the batch's shortest utterance.
    """

    micro_batches: list[list[int]]
    fillers: list[list[int]]


@dataclass(frozen=True)
class MicroBatchLoader:
    """Loads the steps after `steps_done`, up to `total_steps`, and reads none of the earlier ones.

    Every rank works out the same global batches from the sampler, and takes its own part of each.
    """

    dataset: SpeechDataset
    sampler: Sampler
    splitter: MicroBatchSplitter
    data_parallel_rank: int
    data_parallel_size: int
    steps_done: int
    total_steps: int

    def batch_at(self, step: int) -> list[int]:
        """Return the global batch of a step. Steps count from 1."""
        epoch, index = divmod(step - 1, len(self.sampler))
        return self.sampler.batches(epoch)[index]

    def split_over_ranks(self, batch: list[int]) -> list[list[int]]:
        """Return each data-parallel rank's part of a global batch. A small batch leaves some parts empty."""
        if self.data_parallel_size == 1:
            return [batch]
        # The ranks take turns from the longest utterance down, so that their parts take about as long.
        longest_first = np.array(batch)[np.argsort(-self.splitter.durations[batch], kind="stable")]
        return [longest_first[rank :: self.data_parallel_size].tolist() for rank in range(self.data_parallel_size)]

    def plan(self, batch: list[int]) -> StepPlan:
        """Return the micro-batches that this rank runs for a global batch."""
        by_rank = [self.splitter.split(part) if part else [] for part in self.split_over_ranks(batch)]
        own = by_rank[self.data_parallel_rank]
        missing = max(map(len, by_rank)) - len(own)
        shortest = batch[self.splitter.durations[batch].argmin()]
        return StepPlan(own, [[shortest]] * missing)

    @cached_property
    def largest(self) -> list[list[int]]:
        """The one or two micro-batches that need the most memory, of any rank, in the coming epoch."""
        coming_epoch = list(islice(self._remaining_batches(), len(self.sampler)))
        if not coming_epoch:  # the run was stopped after its last step
            coming_epoch = list(self.sampler.batches(0))
        return self.splitter.largest(part for batch in coming_epoch for part in self.split_over_ranks(batch) if part)

    def updates(self, device: torch.device, workers: int) -> Generator[Iterator[Batch], None, None]:
        """For each step, yield its micro-batches, still on the host. Use up one step's before asking for the next.

        One set of workers serves all steps, so it reads ahead across the ends of epochs.
        """
        plans, plans_ahead = tee(map(self.plan, self._remaining_batches()))
        wanted = chain.from_iterable(plan.micro_batches + plan.fillers for plan in plans_ahead)
        if workers:
            loaded = load_in_workers(self.dataset, wanted, workers, pin_memory=device.type == "cuda")
        else:
            loaded = (self.dataset[indices] for indices in wanted)
        with closing(loaded):
            for plan in plans:
                micro_batches = islice(loaded, len(plan.micro_batches))
                fillers = (replace(batch, is_filler=True) for batch in islice(loaded, len(plan.fillers)))
                yield chain(micro_batches, fillers)

    def _remaining_batches(self) -> Iterator[list[int]]:
        epoch, done_in_epoch = divmod(self.steps_done, len(self.sampler))
        batches = chain.from_iterable(map(self.sampler.batches, count(epoch)))
        return islice(batches, done_in_epoch, done_in_epoch + self.total_steps - self.steps_done)
