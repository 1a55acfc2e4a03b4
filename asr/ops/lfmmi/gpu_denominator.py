"""The denominator in Triton. Utterances are the innermost axis, so each arc reads whole rows of memory.

One launch runs all frames of a pass, with a barrier across its programs after each. A frame's values are stored
before they are rescaled, since their sum is known only after that barrier; whoever reads them applies it.
There are no atomic sums of floats, so results repeat bit for bit.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.lfmmi.graph import Graph, rank_within
from asr.ops.transfer import to_device

ROWS, DEPTH, WARPS = 32, 4, 16  # a tile is ROWS states or pdfs × DEPTH of their arcs × the utterances
_MOST_LANES = 64  # utterances in a launch
_NEGLIGIBLE = tl.constexpr(1e-30)  # a state's share; below it the backward pass could overflow


class _Slices(NamedTuple):
    """Arcs grouped by one of their three numbers. Groups of similar size share a slice, padded to whole tiles."""

    row: Tensor  # (slices, ROWS): each group's number, or -1
    bounds: Tensor  # (slices + 1): a slice's tiles
    first: Tensor  # (tiles, DEPTH, ROWS): the arc's other two numbers
    second: Tensor
    probability: Tensor


def _slices(row: NDArray, rows: int, first: NDArray, second: NDArray, probability: NDArray) -> _Slices:
    sizes = np.bincount(row, minlength=rows)
    order, place = np.argsort(-sizes, kind="stable"), np.empty(rows, np.int64)
    place[order] = np.arange(rows)
    bounds = np.append(0, np.cumsum(-(-sizes[order[::ROWS]] // DEPTH)))
    slot = (bounds[place[row] // ROWS] * DEPTH + rank_within(row)) * ROWS + place[row] % ROWS
    tables = [np.pad(order, (0, -rows % ROWS), constant_values=-1).astype(np.int32), bounds.astype(np.int32)]
    for values in first, second, probability:
        tables.append(np.zeros(max(1, bounds[-1]) * DEPTH * ROWS, values.dtype))
        tables[-1][slot] = values
    return _Slices(*map(torch.from_numpy, tables))


def _tables(graph: Graph, device: torch.device) -> tuple[_Slices, _Slices, _Slices, Tensor]:
    if device not in graph._derived:
        probability = np.exp(graph.weight)
        groupings = (
            _slices(graph.target, graph.states, graph.source, graph.pdf, probability),
            _slices(graph.source, graph.states, graph.target, graph.pdf, probability),
            _slices(graph.pdf, max(1, graph.pdfs), graph.source, graph.target, probability),
        )
        by_state = torch.from_numpy(np.stack([np.exp(graph.initial), np.exp(graph.final), graph.occupancy()])).float()
        moved = [_Slices(*(to_device(table, device) for table in grouping)) for grouping in groupings]
        graph._derived[device] = *moved, to_device(by_state, device)
    return graph._derived[device]  # type: ignore[no-any-return]


@triton.jit
def _leaked(stored: tl.tensor, scale: tl.tensor, restart: tl.tensor) -> tl.tensor:
    share = stored * scale
    return tl.where(share < _NEGLIGIBLE, 0.0, share) + restart


@triton.jit
def _inverse(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def _sum_over_programs(
    part: tl.tensor, parts: tl.tensor, arrivals: tl.tensor, step: int, LANES: tl.constexpr, PROGRAMS: tl.constexpr
) -> tl.tensor:
    """Also the barrier. Two buffers take turns, since a program can be one step ahead of the slowest."""
    lane, program, programs = tl.arange(0, LANES), tl.arange(0, PROGRAMS)[:, None], tl.num_programs(0)
    buffer = parts + (step % 2) * PROGRAMS * LANES
    tl.store(buffer + tl.program_id(0) * LANES + lane, part)
    tl.debug_barrier()
    tl.atomic_add(arrivals, 1, sem="release")
    while tl.atomic_add(arrivals, 0, sem="acquire") < (step + 1) * programs:
        pass
    tl.debug_barrier()
    return tl.sum(tl.load(buffer + program * LANES + lane[None, :], program < programs, 0, cache_modifier=".cg"), 0)


@triton.jit(do_not_specialize=["max_frames", "states", "pdfs", "slices"])
def _frames(
    alpha: tl.tensor, sums: tl.tensor, beta: tl.tensor, leaks: tl.tensor, emissions: tl.tensor,
    frames: tl.tensor, ending: tl.tensor, final: tl.tensor, restart: tl.tensor, parts: tl.tensor, arrivals: tl.tensor,
    row_of: tl.tensor, bounds: tl.tensor, neighbour: tl.tensor, pdf: tl.tensor, probability: tl.tensor,
    max_frames: int, states: int, pdfs: int, slices: int,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """Forward: alpha and its sums. Backward: beta and, in `leaks`, what the leak adds to each of its states."""
    lane = tl.arange(0, LANES)
    within = tl.arange(0, DEPTH)[:, None, None] * ROWS + tl.arange(0, ROWS)[None, :, None]
    total = tl.load(leaks + max_frames * LANES + lane) if BACKWARD else tl.load(sums + lane)
    for step in range(max_frames):
        t = tl.cast(max_frames - 1 - step if BACKWARD else step, tl.int64)
        now, later = t * states * LANES, (t + 1) * states * LANES
        emit = emissions + t * pdfs * LANES + lane[None, None, :]
        scale = _inverse(tl.load(sums + (t + 1) * LANES + lane) if BACKWARD else total)
        part = tl.zeros((ROWS, LANES), tl.float32)
        for index in range(tl.program_id(0), slices, tl.num_programs(0)):
            row = tl.load(row_of + index * ROWS + tl.arange(0, ROWS))[:, None]
            terms = tl.zeros((DEPTH, ROWS, LANES), tl.float32)
            for tile in range(tl.load(bounds + index), tl.load(bounds + index + 1)):
                arc = tile * DEPTH * ROWS + within
                other = tl.load(neighbour + arc)
                if BACKWARD:
                    value = tl.load(beta + later + other * LANES + lane[None, None, :]) + total[None, None, :]
                else:
                    value = tl.load(alpha + now + other * LANES + lane[None, None, :])
                    value = _leaked(value, scale[None, None, :], tl.load(restart + other))
                terms += value * tl.load(probability + arc) * tl.load(emit + tl.load(pdf + arc) * LANES)
            place, arrived = row * LANES + lane[None, :], tl.sum(terms, 0)
            if BACKWARD:
                gain = tl.load(restart + row, row >= 0, 0)
                last = tl.load(final + row, row >= 0, 0) * _inverse(tl.load(ending + lane))[None, :]
                arrived = tl.where(tl.load(frames + lane)[None, :] == t, last, arrived * scale[None, :])
                own_scale = _inverse(tl.load(sums + t * LANES + lane))[None, :]
                arrived = tl.where(_leaked(tl.load(alpha + now + place, row >= 0, 0), own_scale, gain) == 0, 0, arrived)
                tl.store(beta + now + place, arrived, row >= 0)
                part += gain * arrived
            else:
                tl.store(alpha + later + place, arrived, row >= 0)
                part += arrived
        total = _sum_over_programs(tl.sum(part, 0), parts, arrivals, step, LANES, PROGRAMS)
        if tl.program_id(0) == 0:
            tl.store(leaks + t * LANES + lane if BACKWARD else sums + (t + 1) * LANES + lane, total)


@triton.jit(do_not_specialize=["states", "pdfs", "slices"])
def _occupations(
    alpha: tl.tensor, sums: tl.tensor, beta: tl.tensor, leaks: tl.tensor, emissions: tl.tensor, restart: tl.tensor,
    out: tl.tensor, row_of: tl.tensor, bounds: tl.tensor, source: tl.tensor, target: tl.tensor, probability: tl.tensor,
    states: int, pdfs: int, slices: int, ROWS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """The posteriors of one slice of pdfs in one frame."""
    index, t, lane = tl.program_id(0) % slices, (tl.program_id(0) // slices).to(tl.int64), tl.arange(0, LANES)
    within = tl.arange(0, DEPTH)[:, None, None] * ROWS + tl.arange(0, ROWS)[None, :, None]
    scale = _inverse(tl.load(sums + t * LANES + lane))[None, None, :]
    leaked = tl.load(leaks + (t + 1) * LANES + lane)[None, None, :]
    terms = tl.zeros((DEPTH, ROWS, LANES), tl.float32)
    for tile in range(tl.load(bounds + index), tl.load(bounds + index + 1)):
        arc = tile * DEPTH * ROWS + within
        origin = tl.load(source + arc)
        before = tl.load(alpha + t * states * LANES + origin * LANES + lane[None, None, :])
        after = tl.load(beta + (t + 1) * states * LANES + tl.load(target + arc) * LANES + lane[None, None, :])
        terms += _leaked(before, scale, tl.load(restart + origin)) * tl.load(probability + arc) * (after + leaked)
    row = tl.load(row_of + index * ROWS + tl.arange(0, ROWS))[:, None]
    place = (t * pdfs + row) * LANES + lane[None, :]
    emitted = tl.sum(terms, 0) * tl.load(emissions + place, row >= 0, 0)
    tl.store(out + place, emitted * _inverse(tl.load(sums + (t + 1) * LANES + lane))[None, :], row >= 0)


def _resident_programs(device: torch.device) -> int:
    """How many can wait for each other. Triton's interpreter runs one at a time."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _group(outputs: Tensor, frames: Tensor, graph: Graph, leak: float, posteriors: Tensor) -> Tensor:
    (batch, max_frames, pdfs), states, device = outputs.shape, graph.states, outputs.device
    lanes = max(16, triton.next_power_of_2(batch))
    into, out_of, by_pdf, (initial, final, occupancy) = _tables(graph, device)
    restart, frames = leak * occupancy, torch.nn.functional.pad(frames, (0, lanes - batch))
    times = torch.arange(max_frames + 1, device=device)[:, None]
    outputs = outputs.masked_fill((times[:-1] >= frames[:batch]).T[..., None], 0)
    peaks = outputs.amax(2, keepdim=True)
    emissions = outputs.new_ones(max_frames, pdfs, lanes)
    emissions[..., :batch] = outputs.sub_(peaks).exp_().permute(1, 2, 0)
    alpha, beta = outputs.new_empty(2, max_frames + 1, states, lanes)
    sums, leaks = outputs.new_empty(2, max_frames + 1, lanes)
    alpha[0], sums[0], ending = initial[:, None], initial.sum(), outputs.new_empty(lanes)
    tile = dict(ROWS=ROWS, DEPTH=DEPTH, LANES=lanes, num_warps=WARPS)

    def run(arcs: _Slices, backward: bool) -> None:
        slices, most = len(arcs.bounds) - 1, _resident_programs(device)
        block = triton.next_power_of_2(most)
        _frames[min(slices, most),](
            alpha, sums, beta, leaks, emissions, frames, ending, final, restart,
            outputs.new_empty(2, block, lanes), frames.new_zeros(1, dtype=torch.int32), *arcs,
            max_frames, states, pdfs, slices, BACKWARD=backward, PROGRAMS=block, launch_cooperative_grid=True, **tile,
        )  # fmt: skip

    run(into, False)
    last = alpha.gather(0, frames.expand(1, states, lanes))[0] / sums.gather(0, frames[None])
    last = torch.where(last >= _NEGLIGIBLE.value, last, 0) + restart[:, None]
    ending.copy_((last * final[:, None]).sum(0))
    total = torch.where(times <= frames, sums, 1).double().log().sum(0) + ending.double().log()
    beta[-1] = torch.where((frames == max_frames) & (last > 0) & (ending > 0), final[:, None] / ending, 0)
    leaks[-1] = (restart[:, None] * beta[-1]).sum(0)
    run(out_of, True)
    if max_frames:
        slices, gamma = len(by_pdf.bounds) - 1, emissions.new_zeros(emissions.shape)
        _occupations[slices * max_frames,](
            alpha, sums, beta, leaks, emissions, restart, gamma, *by_pdf, states, pdfs, slices, **tile
        )
        posteriors.copy_(gamma[..., :batch].permute(2, 0, 1))
    return total[:batch] + peaks.double().sum((1, 2))


def denominator(outputs: Tensor, frames: Tensor, graph: Graph, leak: float) -> tuple[Tensor, Tensor]:
    if outputs.dtype != torch.float32:
        raise ValueError("LF-MMI has no float64 kernel on a GPU: use float32, or the CPU")
    totals, posteriors = outputs.new_empty(len(outputs), dtype=torch.float64), torch.empty_like(outputs)
    for start in range(0, len(outputs), _MOST_LANES):
        part = slice(start, start + _MOST_LANES)
        totals[part] = _group(outputs[part], frames[part], graph, leak, posteriors[part])
    return totals, posteriors
