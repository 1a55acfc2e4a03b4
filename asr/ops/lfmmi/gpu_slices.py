"""Lays out a denominator graph's arcs for the Triton kernels, and divides them evenly among the programs.

The arcs are grouped by their target, their source or their pdf, and the kernels sum each group. Groups of similar size
form a slice, which one program walks tile by tile. A tile of a wide slice holds a few arcs of each of many groups, and
a tile of a deep slice holds many arcs of each of a few groups. A phone language model has some states with hundreds of
arcs. In a wide slice, these would keep one program busy while all others wait at the end of the frame.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.ops.lfmmi.graph import rank_within

MANY = 32  # groups in a wide slice, and arcs of each group in a deep slice's tile
FEW = 4  # groups in a deep slice, and arcs of each group in a wide slice's tile
_SLICE_COST = 1  # in tiles; finishing a slice waits for memory about as long as a tile does
_WIDE_LIMITS = (np.inf, 128, 64, 48, 32, 24, 16, 12, 8, 4)  # the candidates for the largest group of a wide slice


class Slices(NamedTuple):
    """The tables that the kernels read. Padding arcs have the probability 0."""

    groups: NDArray  # (slices, MANY): each slice's groups, padded with -1
    tiles: NDArray  # (slices, 2): each slice's first tile, and the one after its last
    first: NDArray  # (tiles × MANY × FEW): those two of an arc's source, target and pdf that do not name its group
    second: NDArray
    probability: NDArray


class Division(NamedTuple):
    """Which program takes which slice. Slices are numbered from the largest groups down, so the deep ones are first."""

    deep_slices: int
    program_of_slice: NDArray
    longest: int  # the busiest program's work, in tiles, with `_SLICE_COST` for each slice

    def order(self) -> NDArray:
        """Return the slices' numbers, program by program."""
        return np.argsort(self.program_of_slice, kind="stable")

    def schedule(self) -> NDArray:
        """Return the places in `order` where program p's deep slices begin, at 2p, and its wide ones, at 2p + 1."""
        places = 2 * self.program_of_slice
        places[self.deep_slices :] += 1
        programs = self.program_of_slice.max() + 1
        return np.append(0, np.bincount(places, minlength=2 * programs).cumsum()).astype(np.int32)


def _cut(sizes: NDArray, deep_slices: int) -> tuple[NDArray, NDArray]:
    """Cut groups of falling sizes into slices, and return each slice's first group and its number of tiles."""
    deep_starts = np.arange(deep_slices) * FEW
    wide_starts = np.arange(deep_slices * FEW, len(sizes), MANY)
    tiles = np.concatenate([np.ceil(sizes[deep_starts] / MANY), np.ceil(sizes[wide_starts] / FEW)])
    return np.concatenate([deep_starts, wide_starts]), tiles.astype(np.int64)


def _assign(sizes: NDArray, deep_slices: int, programs: int) -> Division:
    """Give each slice, from the longest down, to the program that has the least work so far."""
    _, tiles = _cut(sizes, deep_slices)
    loads = [(0, program) for program in range(programs)]
    program_of_slice = np.empty(len(tiles), np.int64)
    for index in np.argsort(-tiles, kind="stable"):
        load, program = loads[0]
        program_of_slice[index] = program
        heapq.heapreplace(loads, (load + int(tiles[index]) + _SLICE_COST, program))
    return Division(deep_slices, program_of_slice, longest=max(loads)[0])


def divide(group_of_arc: NDArray, groups: int, programs: int) -> Division:
    """Find the number of deep slices with which the busiest of at most `programs` programs ends soonest."""
    sizes = np.sort(np.bincount(group_of_arc, minlength=groups))[::-1]
    candidates = sorted({int(np.ceil((sizes > limit).sum() / FEW)) for limit in _WIDE_LIMITS})
    divisions = [_assign(sizes, deep_slices, programs) for deep_slices in candidates]
    return min(divisions, key=lambda division: division.longest)


def lay_out(
    group_of_arc: NDArray, groups: int, first: NDArray, second: NDArray, probability: NDArray,
    division: Division | None = None,
) -> Slices:  # fmt: skip
    """Build the tables, with the slices in the order of `division`. Without one, all slices are wide."""
    deep_slices = division.deep_slices if division else 0
    sizes = np.bincount(group_of_arc, minlength=groups)
    by_size = np.argsort(-sizes, kind="stable")
    starts, tiles = _cut(sizes[by_size], deep_slices)
    first_tiles = tiles.cumsum() - tiles

    rank = np.argsort(by_size)
    slice_of_group = np.searchsorted(starts, rank, side="right") - 1
    row_of_group = rank - starts[slice_of_group]
    group_table = np.full((len(starts), MANY), -1, np.int32)
    group_table[slice_of_group, row_of_group] = np.arange(groups)

    # A slice holds the first arc of each of its groups, then the second of each, and so on.
    slice_of_arc = slice_of_group[group_of_arc]
    rows = np.where(slice_of_arc < deep_slices, FEW, MANY)
    slots = first_tiles[slice_of_arc] * MANY * FEW + rank_within(group_of_arc) * rows + row_of_group[group_of_arc]

    def in_slots(values: NDArray) -> NDArray:
        table = np.zeros(max(1, tiles.sum()) * MANY * FEW, values.dtype)
        table[slots] = values
        return table

    tile_table = np.stack([first_tiles, first_tiles + tiles], 1).astype(np.int32)
    order = division.order() if division else np.arange(len(starts))
    return Slices(group_table[order], tile_table[order], in_slots(first), in_slots(second), in_slots(probability))
