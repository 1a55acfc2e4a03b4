"""The joint's dropout mask: a hash of the seed and the position."""

from torch import Tensor

MASK32 = 0xFFFFFFFF
# Below 2**31, so that products of 32-bit values fit in int64.
MIX_A, MIX_B, UNIT_STRIDE = 0x21F0AAAD, 0x735A2D97, 0x3C6EF35F


def mix(x: Tensor) -> Tensor:
    """A 32-bit integer hash. Both kernels repeat it, so every device draws the same dropout mask."""
    x = x & MASK32
    x = ((x ^ (x >> 16)) * MIX_A) & MASK32
    x = ((x ^ (x >> 15)) * MIX_B) & MASK32
    return x ^ (x >> 15)


def cell_keys(seed: Tensor, utterance: Tensor, t: Tensor, u: Tensor) -> Tensor:
    return mix(mix(mix(mix(mix(seed) + (seed >> 32)) + utterance) + t) + u)


def drop_threshold(dropout: float) -> int:
    """A unit is kept when the top 24 bits of its hash reach this value."""
    return round(dropout * 2**24)
