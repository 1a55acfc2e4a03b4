"""Measures how long a step takes and how much memory training has needed, without waiting for a GPU."""

import resource
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_Item = TypeVar("_Item")


class StepSpeed(NamedTuple):
    """What one rank measured in one step."""

    seconds: float
    data_wait_seconds: float
    audio_seconds: float
    peak_bytes: int


class Stopwatch:
    """Times one step, from the moment that this object is made.

    The host runs ahead of a GPU, so there the times are taken by events in the GPU's own queue.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._data_wait_seconds = 0.0
        self._peak_bytes = 0
        self._start = self._end = self._now()

    def timing_waits(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """Yield the items, and count the time that each takes to arrive as waiting for data."""
        asked = time.perf_counter()
        for item in items:
            self._data_wait_seconds += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def stop(self) -> None:
        """Mark the end of the step."""
        self._end = self._now()
        self._peak_bytes = _peak_bytes(self._device)

    def read(self, audio_seconds: float) -> StepSpeed:
        """Return the measurements. The device must have finished the step."""
        if isinstance(self._start, float):
            seconds = self._end - self._start
        else:
            seconds = self._start.elapsed_time(self._end) / 1000
        return StepSpeed(seconds, self._data_wait_seconds, audio_seconds, self._peak_bytes)

    def _now(self) -> Any:
        """Return the time on the host's clock, or an event that will hold the time on the GPU's."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def _peak_bytes(device: torch.device) -> int:
    """Return the most that tensors have taken on a GPU so far, or else the most that this process has had resident."""
    if device.type == "cuda":
        # max_memory_allocated gives the same number, but first flattens and sorts all of the allocator's statistics.
        return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"])
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def speed_by_tag(by_rank: Sequence[NDArray]) -> dict[str, Tensor]:
    """Return the figures of the whole job, from each rank's table with a `StepSpeed` in each row."""
    seconds, data_wait_seconds, audio_seconds, peak_bytes = torch.from_numpy(np.stack(by_rank)).float().unbind(2)
    slowest = seconds.amax(0)
    return {
        "speed/step_seconds": slowest,
        "speed/data_wait_seconds": data_wait_seconds.amax(0),
        "speed/audio_seconds_per_second": audio_seconds.sum(0) / slowest,
        "speed/peak_memory_gib": peak_bytes.amax(0) / 2**30,
    }
