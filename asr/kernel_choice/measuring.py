"""Measures the time, the memory and the error of a piece of work, on a CPU or a GPU."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Work = Callable[[], object]

_WARM_UP_ROUNDS = 2  # the first compiles, and the second fills the allocator's pools
_WEIGHT_OF_LARGEST_ERROR = 0.25  # rounding makes the largest error several times the typical one


def milliseconds(work: Work, device: torch.device) -> float:
    """Time one call of `work`. On a GPU this includes the time that the device spends waiting for the host."""
    if device.type != "cuda":
        started = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - started)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def race(contenders: Mapping[str, Work], device: torch.device, rounds: int) -> dict[str, float]:
    """Return each contender's median time in ms. They take turns, so that a busy moment falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(min(rounds, _WARM_UP_ROUNDS) + rounds):
        for name, work in contenders.items():
            times[name].append(milliseconds(work, device))
    return {name: statistics.median(own[-rounds:]) for name, own in times.items()}


def peak_gpu_mib(work: Work, device: torch.device) -> float | None:
    """Return the most GPU memory that torch holds during `work`, above what it held before; None on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**20


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the worst error of any tensor, relative to its size. It is infinite where only one side is finite.

    The largest single error counts too, since one wrong utterance in a large batch hardly moves the norm.
    """
    worst = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        theirs = theirs.detach().double()
        ours = ours.detach().to(theirs.device).double()
        difference = torch.where(ours == theirs, 0, ours - theirs)  # equal infinities agree
        if not difference.isfinite().all():
            return math.inf
        if not difference.any():
            continue
        scale = theirs.nan_to_num(posinf=0, neginf=0)
        by_norm = float(difference.norm() / scale.norm())
        by_largest = float(difference.abs().max() / scale.abs().max())
        worst = max(worst, by_norm, _WEIGHT_OF_LARGEST_ERROR * by_largest)
    return worst
