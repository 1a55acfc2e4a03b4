"""The device and the measurements that the benchmarks share."""

import itertools
from collections.abc import Mapping

import torch

from asr.devices import choose_device, device_name
from asr.kernel_choice import measuring
from asr.kernel_choice.measuring import Work

DEVICE = choose_device("auto")
ON_GPU = DEVICE.type == "cuda"


def header() -> str:
    """Return the device's name and torch's version, which every benchmark prints first."""
    return f"{device_name(DEVICE)}, torch {torch.__version__}"


def race(contenders: Mapping[str, Work], rounds: int) -> dict[str, float]:
    """Return each contender's median wall time in ms. They take turns, so that a busy moment falls on all of them."""
    return measuring.race(contenders, DEVICE, rounds)


def peak_mib(work: Work) -> float:
    """Return the most memory that torch holds at once during `work`, above what it held before."""
    on_gpu = measuring.peak_gpu_mib(work, DEVICE)
    return peak_cpu_mib(work) if on_gpu is None else on_gpu


def peak_cpu_mib(work: Work) -> float:
    """Return the most of the host's memory that torch holds at once during `work`, above what it held before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((event for event in events if event.name() == "[memory]"), key=lambda event: event.start_ns())
    return float(max(itertools.accumulate(event.nbytes() for event in changes))) / 2**20
