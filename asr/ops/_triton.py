"""Pieces that several Triton kernels share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from asr.errors import check_choice

# Stands for log 0. It is finite, so that differences never give NaN.
LOG_ZERO = tl.constexpr(-1e30)
# What a count of 1 stands for in `add_probabilities`. An int32 then holds sums below 2.
PROBABILITY_UNIT = tl.constexpr(2.0**-30)

_Tiles = TypeVar("_Tiles")


@triton.jit
def log_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))


@triton.jit
def add_probabilities(counts: tl.tensor, probabilities: tl.tensor, mask: tl.tensor) -> None:
    """Add probabilities to int32 counts, of which several may have one address. A NaN is left out.

    Atomic additions happen in no fixed order, which would change a sum of floats but does not change one of integers.
    """
    rounded = probabilities / PROBABILITY_UNIT + 0.5
    tl.atomic_add(counts, rounded.to(tl.int32), mask & (rounded >= 1), sem="relaxed")


def block_size(count: int, limit: int | None = None) -> int:
    """Return a power of two that covers `count`. The floor of 32 keeps the number of compiled variants low."""
    block = max(32, triton.next_power_of_2(count))
    return block if limit is None else min(block, limit)


def warps(block: int) -> int:
    """Return the number of warps that gives each thread four elements of a block, within the limits of 1 and 8."""
    return min(8, max(1, block // 128))


class Card(NamedTuple):
    """What the kernels need to know about a GPU to choose their tiles and grids."""

    multiprocessors: int
    shared_kib: int  # the most shared memory that one program may take
    has_tma: bool  # whether it has the tensor memory accelerator, which came with sm_90


def describe_card(device: torch.device) -> Card:
    """Describe the GPU behind `device`. On a CPU, Triton's interpreter runs the kernels, one program at a time."""
    if device.type != "cuda":
        return Card(multiprocessors=1, shared_kib=227, has_tma=True)
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(properties.multi_processor_count, shared_bytes // 1024, has_tma=properties.major >= 9)


class TileChoice(Generic[_Tiles]):
    """Lets a caller replace an op's default tiles by other named ones, so that they can be timed on a card."""

    def __init__(self, candidates: Mapping[str, _Tiles]) -> None:
        self._candidates = candidates
        self._name: ContextVar[str | None] = ContextVar("tiles", default=None)

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Give these tiles to the calls with 16-bit inputs inside the context, and to their backward passes."""
        check_choice("tiles", name, *self._candidates)
        token = self._name.set(name)
        try:
            yield
        finally:
            self._name.reset(token)

    def current(self, default: str) -> _Tiles:
        """Return the tiles that the caller has asked for, or else those with the name `default`."""
        return self._candidates[self._name.get() or default]
