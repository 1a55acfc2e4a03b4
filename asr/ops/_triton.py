"""Pieces that several Triton kernels share."""

import triton
import triton.language as tl

# Stands for log 0. It is finite, so that differences never give NaN.
LOG_ZERO = tl.constexpr(-1e30)


@triton.jit
def log_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b)))


def block_size(count: int, limit: int | None = None) -> int:
    """A power of two that covers `count`. The floor of 32 keeps the number of compiled variants low."""
    block = max(32, triton.next_power_of_2(count))
    return block if limit is None else min(block, limit)


def warps(block: int) -> int:
    return min(8, max(1, block // 128))
