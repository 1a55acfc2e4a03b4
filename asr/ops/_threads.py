"""Spreads the work of numba kernels, which release the interpreter's lock, over as many threads as torch uses."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

_Job = TypeVar("_Job")


@functools.cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Keep one pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(threads)


def run_in_threads(work: Callable[[_Job], object], jobs: Sequence[_Job]) -> None:
    """Call `work` on every job, and return when all have ended."""
    if len(jobs) <= 1 or torch.get_num_threads() == 1:
        for job in jobs:
            work(job)
        return
    pool = _pool(torch.get_num_threads(), os.getpid())
    futures = [pool.submit(work, job) for job in jobs]
    try:
        for future in futures:
            future.result()
    finally:
        wait(futures)  # even after Ctrl-C, since a kernel may hold bare addresses


def even_slices(count: int, smallest: int = 1) -> list[slice]:
    """Split `count` items into a slice for each thread, or into fewer where a slice would have under `smallest`."""
    parts = max(1, min(torch.get_num_threads(), count // max(1, smallest)))
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
