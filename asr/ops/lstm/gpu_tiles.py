"""The tile sizes of the LSTM's recurrence."""

from typing import NamedTuple

import torch

from asr.ops._triton import TileChoice, describe_card


class Tile(NamedTuple):
    """The part of one step that one task computes, and how its kernel is compiled and launched."""

    rows: int  # utterances
    units: int
    depth: int  # how much of the product's inner dimension one turn of the loop takes
    warps: int
    stages: int  # how many turns' operands are loaded ahead
    programs: int  # on each multiprocessor; their registers and shared memory must fit there together


class Tiles(NamedTuple):
    """A tile for each direction, and the shared memory that a card must offer for them."""

    forward: Tile
    backward: Tile
    shared_kib: int = 99


FLOAT32_TILES = Tiles(Tile(32, 16, 32, 4, 3, 1), Tile(32, 32, 64, 4, 3, 1))
# For 16-bit inputs, by utterances and units. Small tiles keep more multiprocessors busy when the batch is small.
# Large ones read the operands fewer times.
TILE_CANDIDATES: dict[str, Tiles] = {
    "32x16": Tiles(Tile(32, 16, 64, 4, 4, 2), Tile(32, 16, 128, 4, 4, 2)),
    "64x64": Tiles(Tile(64, 64, 64, 8, 3, 1), Tile(64, 64, 128, 8, 3, 1)),
    "64x32, 3 stages": Tiles(Tile(64, 32, 64, 4, 3, 2), Tile(64, 32, 128, 4, 3, 2)),
    "64x32, 4 stages": Tiles(Tile(64, 32, 64, 4, 4, 2), Tile(64, 32, 128, 4, 4, 2), shared_kib=163),
}
_choice = TileChoice(TILE_CANDIDATES)
using_tiles = _choice.using


def usable_tiles(device: torch.device) -> list[str]:
    """List the candidates that fit into this card's shared memory."""
    available = describe_card(device).shared_kib
    return [name for name, tiles in TILE_CANDIDATES.items() if tiles.shared_kib <= available]


def default_tiles(device: torch.device) -> str:
    """Name the candidate that this card gets unless `using_tiles` asks for another: the last one that fits."""
    return usable_tiles(device)[-1]


def tiles_for(dtype: torch.dtype, device: torch.device) -> Tiles:
    """Return the tiles for a recurrence in this dtype on this device."""
    if dtype == torch.float32:
        return FLOAT32_TILES
    return _choice.current(default_tiles(device))
