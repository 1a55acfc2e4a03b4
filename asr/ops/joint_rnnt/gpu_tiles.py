"""The tile sizes of the joint's four matrix products."""

from typing import NamedTuple

import torch
from torch import Tensor

from asr.ops._triton import TileChoice, describe_card


class Tile(NamedTuple):
    """The part of a product that one program computes, and how it is compiled."""

    rows: int
    columns: int
    depth: int  # how much of the inner dimension one turn of the loop takes
    warps: int
    stages: int  # how many turns' operands are loaded ahead


class Tiles(NamedTuple):
    """A tile for each product, and the shared memory that a card must offer for them."""

    arc_scores: Tile
    logit_gradient: Tile
    weight_gradient: Tile
    hidden_gradient: Tile
    shared_kib: int = 99

    @classmethod
    def all_alike(cls, tile: Tile) -> "Tiles":
        return cls(tile, tile, tile, tile)


FLOAT32_TILES = Tiles.all_alike(Tile(64, 64, 32, 4, 3))
# For 16-bit inputs, by rows, columns and depth.
TILE_CANDIDATES: dict[str, Tiles] = {
    "64x64x32": FLOAT32_TILES,
    "128x64x64": Tiles.all_alike(Tile(128, 64, 64, 4, 3)),
    "128x128x32": Tiles.all_alike(Tile(128, 128, 32, 8, 3)),
    "128x128x64": Tiles(
        arc_scores=Tile(128, 128, 64, 4, 3),
        logit_gradient=Tile(128, 128, 32, 4, 4),
        weight_gradient=Tile(128, 256, 64, 8, 4),
        hidden_gradient=Tile(128, 128, 64, 4, 3),
        shared_kib=227,
    ),
}
_choice = TileChoice(TILE_CANDIDATES)
using_tiles = _choice.using


def usable_tiles(device: torch.device) -> list[str]:
    """List the candidates that fit into this card's shared memory, from the smallest to the largest."""
    available = describe_card(device).shared_kib
    return [name for name, tiles in TILE_CANDIDATES.items() if tiles.shared_kib <= available]


def default_tiles(device: torch.device) -> str:
    """Name the candidate that this card gets unless `using_tiles` asks for another."""
    return usable_tiles(device)[-1]


def tiles_for(operand: Tensor) -> Tiles:
    """Return the tiles for products of this tensor's dtype on its device."""
    if operand.dtype == torch.float32:
        return FLOAT32_TILES
    return _choice.current(default_tiles(operand.device))
