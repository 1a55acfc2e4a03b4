"""Helps to find out at the start, and not hours in, whether the largest micro-batch fits into memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from asr.errors import UserError
from asr.parallel import shards

_OPTIMIZER_COPIES = 3  # of the weights: two moments and the update


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """At the end, clear the model's gradients and put its buffers back as they were."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        model.zero_grad()
        with torch.no_grad():
            for buffer, before in saved:
                buffer.copy_(before)


@contextmanager
def room_for_optimizer(model: nn.Module, device: torch.device, needed: bool) -> Iterator[None]:
    """Hold the memory that the optimizer's state will take. That is `needed` until its first step allocates it."""
    weight_bytes = sum(shards.local(param).nbytes for param in model.parameters() if param.requires_grad)
    room = torch.empty(_OPTIMIZER_COPIES * weight_bytes if needed else 0, dtype=torch.uint8, device=device)
    try:
        yield
    finally:
        del room


@contextmanager
def out_of_memory_as(message: Callable[[], str]) -> Iterator[None]:
    """Turn running out of memory into a `UserError` with the given message, and explain a data loader's dead worker."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # On the CPU, torch raises a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise UserError(message()) from None
        if str(error).startswith("DataLoader worker"):
            raise ChildProcessError(
                f"{str(error).strip().rstrip('.')}, which is how a system that is short of memory ends a process. "
                "Lower train.workers, and run the same command again."
            ) from None
        raise
