"""Timing for the benchmarks. Contenders take turns, so that a busy moment falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from asr.devices import choose_device, device_name

DEVICE = choose_device("auto")


def header() -> str:
    return f"{device_name(DEVICE)}, torch {torch.__version__}"


def _once(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return 1e3 * (time.perf_counter() - start)


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median wall time in ms, after three rounds of warm-up."""
    times = [[_once(work) for work in contenders.values()] for _ in range(3 + rounds)][3:]
    return dict(zip(contenders, map(statistics.median, zip(*times, strict=True)), strict=True))
