"""Keeps batch norm's running statistics the same on every rank, and untouched by a step that is skipped."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from asr.parallel.model import flatten, unflatten


class RunningStatistics:
    """The running means and variances of all of a model's norms, handled as one flat tensor."""

    def __init__(self, model: nn.Module) -> None:
        self._buffers = [
            buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))
        ]

    def snapshot(self) -> Tensor | None:
        """Return a copy of the statistics, or None if the model has none."""
        return flatten(self._buffers) if self._buffers else None

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what the forward passes inside the context do to the statistics."""
        before = self.snapshot()
        yield
        self.restore(before)

    def restore(self, before: Tensor | None) -> None:
        """Go back to the snapshot."""
        if before is not None:
            unflatten(before, self._buffers)

    def average_over_ranks(self, before: Tensor | None, weight: float) -> None:
        """Average the ranks' changes since the snapshot. `weight` is this rank's fraction of the step's utterances."""
        if before is None:
            return
        change = (flatten(self._buffers) - before) * weight
        dist.all_reduce(change)
        unflatten(before + change, self._buffers)

    def restore_if(self, condition: Tensor, before: Tensor | None) -> None:
        """Go back to the snapshot if `condition` is true, without waiting for the device to say whether it is."""
        if before is not None:
            unflatten(torch.where(condition, before, flatten(self._buffers)), self._buffers)
