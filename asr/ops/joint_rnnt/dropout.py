"""The joint's dropout mask, which is a hash of the seed and the position."""

import torch
from torch import Tensor

MASK32 = 0xFFFFFFFF
# These are below 2**31, so that their products with 32-bit values fit in int64.
MIX_A = 0x21F0AAAD
MIX_B = 0x735A2D97
UNIT_STRIDE = 0x3C6EF35F


def mix(x: Tensor) -> Tensor:
    """Hash int64 values to 32 bits. Every body repeats this hash, so every device draws the same dropout mask."""
    x = x & MASK32
    x = ((x ^ (x >> 16)) * MIX_A) & MASK32
    x = ((x ^ (x >> 15)) * MIX_B) & MASK32
    return x ^ (x >> 15)


def frame_keys(seed: Tensor, utterance: Tensor, t: Tensor) -> Tensor:
    """Return the key from which the keys of a frame's cells follow."""
    return mix(mix(mix(mix(seed) + (seed >> 32)) + utterance) + t)


def cell_keys(seed: Tensor, utterance: Tensor, t: Tensor, u: Tensor) -> Tensor:
    """Return the key from which the mask of each cell (utterance, t, u) follows."""
    return mix(frame_keys(seed, utterance, t) + u)


def drop_threshold(dropout: float) -> int:
    """Return the value that the top 24 bits of a unit's hash must reach for the unit to be kept."""
    return round(dropout * 2**24)


def kept_units(keys: Tensor, width: int, dropout: float) -> Tensor:
    """Return whether each of a cell's `width` units is kept. This is `mix` in int32, which moves half the bytes."""
    x = keys.int()[..., None] + (torch.arange(width, device=keys.device) * UNIT_STRIDE).int()
    for shift, factor in (16, MIX_A), (15, MIX_B):
        x.bitwise_xor_(_shifted(x, shift)).mul_(factor)
    return _shifted(x.bitwise_xor_(_shifted(x, 15)), 8) >= drop_threshold(dropout)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Shift int32 values to the right as if they had no sign."""
    return (x >> bits).bitwise_and_(MASK32 >> bits)
