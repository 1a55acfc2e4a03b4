"""The denominator in Triton. Utterances are the innermost axis, the lanes, so each arc reads whole rows of memory.

One launch runs all frames of one direction, with a barrier across its programs after each. A frame's values are stored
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

from asr.ops._triton import describe_card
from asr.ops.lfmmi import gpu_slices
from asr.ops.lfmmi.graph import Graph
from asr.ops.transfer import to_device

_WARPS = 16
_MOST_LANES = 64  # utterances in a launch
_NEGLIGIBLE = tl.constexpr(1e-30)  # a state's probability; below it the backward pass could overflow


class _Tables(NamedTuple):
    """A graph on the device. Each list holds the fields of `gpu_slices.Slices`; the first two add their schedule."""

    by_target: list[Tensor]
    by_source: list[Tensor]
    by_pdf: list[Tensor]
    by_state: Tensor  # (3, states): the initial and the final probabilities, and the occupancy


def _tables(graph: Graph, device: torch.device) -> _Tables:
    """Return the graph's tables on this device, which are built once."""
    if device not in graph._derived:
        probability = np.exp(graph.weight)
        programs = describe_card(device).multiprocessors  # no more can wait for each other

        def send(*tables: NDArray) -> list[Tensor]:
            return [to_device(torch.from_numpy(table), device) for table in tables]

        def for_frames(state: NDArray, neighbour: NDArray) -> list[Tensor]:
            division = gpu_slices.divide(state, graph.states, programs)
            slices = gpu_slices.lay_out(state, graph.states, neighbour, graph.pdf, probability, division)
            return send(*slices, division.schedule())

        by_state = np.stack([np.exp(graph.initial), np.exp(graph.final), graph.occupancy()], dtype=np.float32)
        graph._derived[device] = _Tables(
            by_target=for_frames(graph.target, graph.source),
            by_source=for_frames(graph.source, graph.target),
            by_pdf=send(*gpu_slices.lay_out(graph.pdf, max(1, graph.pdfs), graph.source, graph.target, probability)),
            by_state=to_device(torch.from_numpy(by_state), device),
        )
    tables: _Tables = graph._derived[device]
    return tables


@triton.jit
def _leaked(stored: tl.tensor, scale: tl.tensor, restart: tl.tensor) -> tl.tensor:
    """Turn a stored alpha into the state's probability: rescale it, drop it if negligible, and add the leak."""
    rescaled = stored * scale
    return tl.where(rescaled < _NEGLIGIBLE, 0.0, rescaled) + restart


@triton.jit
def _inverse(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def _arcs_of_tile(ROWS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Return the places (DEPTH, ROWS, 1) of the arcs within a tile of ROWS groups."""
    return tl.arange(0, DEPTH)[:, None, None] * ROWS + tl.arange(0, ROWS)[None, :, None]


@triton.jit
def _sum_over_programs(
    part: tl.tensor, parts: tl.tensor, arrivals: tl.tensor, step: int, LANES: tl.constexpr, PROGRAMS: tl.constexpr
) -> tl.tensor:
    """Wait for all programs, and return the sum of their parts.

    Two buffers take turns, since a program can be one step ahead of the slowest.
    """
    lane = tl.arange(0, LANES)
    program = tl.arange(0, PROGRAMS)[:, None]
    programs = tl.num_programs(0)
    buffer = parts + (step % 2) * PROGRAMS * LANES
    tl.store(buffer + tl.program_id(0) * LANES + lane, part)
    tl.debug_barrier()
    tl.atomic_add(arrivals, 1, sem="release")
    while tl.atomic_add(arrivals, 0, sem="acquire") < (step + 1) * programs:
        pass
    tl.debug_barrier()
    return tl.sum(tl.load(buffer + program * LANES + lane[None, :], program < programs, 0, cache_modifier=".cg"), 0)


@triton.jit
def _advance_slices(
    begin: tl.tensor, end: tl.tensor, t: tl.tensor, total: tl.tensor, buffers: tl.tensor, slices: tl.tensor,
    states: int, pdfs: int, BACKWARD: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Take the states of the slices from `begin` to `end` across frame t, and return their part of the next `total`."""
    alpha, sums, beta, emissions, frames, ending, final, restart = buffers
    groups, tiles, neighbour, pdf, probability = slices
    lane = tl.arange(0, LANES)
    now = t * states * LANES
    later = (t + 1) * states * LANES
    emit = emissions + t * pdfs * LANES + lane[None, None, :]
    scale = _inverse(tl.load(sums + (t + 1) * LANES + lane) if BACKWARD else total)
    part = tl.zeros((ROWS, LANES), tl.float32)
    for index in range(begin, end):
        state = tl.load(groups + index * max(ROWS, DEPTH) + tl.arange(0, ROWS))[:, None]
        terms = tl.zeros((DEPTH, ROWS, LANES), tl.float32)
        for tile in range(tl.load(tiles + 2 * index), tl.load(tiles + 2 * index + 1)):
            arc = tile * DEPTH * ROWS + _arcs_of_tile(ROWS, DEPTH)
            other = tl.load(neighbour + arc)
            if BACKWARD:
                value = tl.load(beta + later + other * LANES + lane[None, None, :]) + total[None, None, :]
            else:
                value = tl.load(alpha + now + other * LANES + lane[None, None, :])
                value = _leaked(value, scale[None, None, :], tl.load(restart + other))
            terms += value * tl.load(probability + arc) * tl.load(emit + tl.load(pdf + arc) * LANES)
        place = state * LANES + lane[None, :]
        arrived = tl.sum(terms, 0)
        if BACKWARD:
            gain = tl.load(restart + state, state >= 0, 0)
            last = tl.load(final + state, state >= 0, 0) * _inverse(tl.load(ending + lane))[None, :]
            arrived = tl.where(tl.load(frames + lane)[None, :] == t, last, arrived * scale[None, :])
            own_scale = _inverse(tl.load(sums + t * LANES + lane))[None, :]
            arrived = tl.where(_leaked(tl.load(alpha + now + place, state >= 0, 0), own_scale, gain) == 0, 0, arrived)
            tl.store(beta + now + place, arrived, state >= 0)
            part += gain * arrived
        else:
            tl.store(alpha + later + place, arrived, state >= 0)
            part += arrived
    return tl.sum(part, 0)


@triton.jit(do_not_specialize=["max_frames", "states", "pdfs"])
def _frames(
    alpha: tl.tensor, sums: tl.tensor, beta: tl.tensor, leaks: tl.tensor, emissions: tl.tensor,
    frames: tl.tensor, ending: tl.tensor, final: tl.tensor, restart: tl.tensor, parts: tl.tensor, arrivals: tl.tensor,
    groups: tl.tensor, tiles: tl.tensor, neighbour: tl.tensor, pdf: tl.tensor, probability: tl.tensor,
    schedule: tl.tensor, max_frames: int, states: int, pdfs: int,
    BACKWARD: tl.constexpr, MANY: tl.constexpr, FEW: tl.constexpr, LANES: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """Going forward, fill alpha and its sums. Going backward, fill beta and `leaks`, which the leak adds to beta."""
    lane = tl.arange(0, LANES)
    buffers = alpha, sums, beta, emissions, frames, ending, final, restart
    slices = groups, tiles, neighbour, pdf, probability
    first_deep = tl.load(schedule + 2 * tl.program_id(0))
    first_wide = tl.load(schedule + 2 * tl.program_id(0) + 1)
    end = tl.load(schedule + 2 * tl.program_id(0) + 2)
    total = tl.load(leaks + max_frames * LANES + lane) if BACKWARD else tl.load(sums + lane)
    for step in range(max_frames):
        t = tl.cast(max_frames - 1 - step if BACKWARD else step, tl.int64)
        part = tl.zeros((LANES,), tl.float32)
        if first_deep < first_wide:
            part += _advance_slices(
                first_deep, first_wide, t, total, buffers, slices, states, pdfs, BACKWARD, FEW, MANY, LANES
            )
        if first_wide < end:
            part += _advance_slices(
                first_wide, end, t, total, buffers, slices, states, pdfs, BACKWARD, MANY, FEW, LANES
            )
        total = _sum_over_programs(part, parts, arrivals, step, LANES, PROGRAMS)
        if tl.program_id(0) == 0:
            tl.store(leaks + t * LANES + lane if BACKWARD else sums + (t + 1) * LANES + lane, total)


@triton.jit(do_not_specialize=["states", "pdfs", "slices"])
def _occupations(
    alpha: tl.tensor, sums: tl.tensor, beta: tl.tensor, leaks: tl.tensor, emissions: tl.tensor, restart: tl.tensor,
    out: tl.tensor, groups: tl.tensor, tiles: tl.tensor, source: tl.tensor, target: tl.tensor, probability: tl.tensor,
    states: int, pdfs: int, slices: int, MANY: tl.constexpr, FEW: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program stores the posteriors of one wide slice of pdfs in one frame. No program waits for another."""
    index = tl.program_id(0) % slices
    t = (tl.program_id(0) // slices).to(tl.int64)
    lane = tl.arange(0, LANES)
    scale = _inverse(tl.load(sums + t * LANES + lane))[None, None, :]
    leaked = tl.load(leaks + (t + 1) * LANES + lane)[None, None, :]
    terms = tl.zeros((FEW, MANY, LANES), tl.float32)
    for tile in range(tl.load(tiles + 2 * index), tl.load(tiles + 2 * index + 1)):
        arc = tile * FEW * MANY + _arcs_of_tile(MANY, FEW)
        origin = tl.load(source + arc)
        before = tl.load(alpha + t * states * LANES + origin * LANES + lane[None, None, :])
        after = tl.load(beta + (t + 1) * states * LANES + tl.load(target + arc) * LANES + lane[None, None, :])
        terms += _leaked(before, scale, tl.load(restart + origin)) * tl.load(probability + arc) * (after + leaked)
    pdf = tl.load(groups + index * MANY + tl.arange(0, MANY))[:, None]
    place = (t * pdfs + pdf) * LANES + lane[None, :]
    emitted = tl.sum(terms, 0) * tl.load(emissions + place, pdf >= 0, 0)
    tl.store(out + place, emitted * _inverse(tl.load(sums + (t + 1) * LANES + lane))[None, :], pdf >= 0)


def _forward_backward(outputs: Tensor, frames: Tensor, graph: Graph, leak: float, posteriors: Tensor) -> Tensor:
    """Fill `posteriors` for up to `_MOST_LANES` utterances, and return their log-likelihoods."""
    batch, max_frames, pdfs = outputs.shape
    states = graph.states
    lanes = max(16, triton.next_power_of_2(batch))
    tables = _tables(graph, outputs.device)
    initial, final, occupancy = tables.by_state
    restart = leak * occupancy
    frames = torch.nn.functional.pad(frames, (0, lanes - batch))
    times = torch.arange(max_frames + 1, device=outputs.device)[:, None]

    outputs = outputs.masked_fill((times[:-1] >= frames[:batch]).T[..., None], 0)
    peaks = outputs.amax(2, keepdim=True)
    emissions = outputs.new_ones(max_frames, pdfs, lanes)
    emissions[..., :batch] = outputs.sub_(peaks).exp_().permute(1, 2, 0)
    alpha, beta = outputs.new_empty(2, max_frames + 1, states, lanes)
    sums, leaks = outputs.new_empty(2, max_frames + 1, lanes)
    ending = outputs.new_empty(lanes)  # the probability of ending after the utterance's last frame
    tile = dict(MANY=gpu_slices.MANY, FEW=gpu_slices.FEW, LANES=lanes, num_warps=_WARPS)

    def run_frames(arcs: list[Tensor], backward: bool) -> None:
        programs = len(arcs[-1]) // 2
        block = triton.next_power_of_2(describe_card(outputs.device).multiprocessors)  # one variant for all graphs
        parts = outputs.new_empty(2, block, lanes)
        arrivals = frames.new_zeros(1, dtype=torch.int32)
        _frames[programs,](
            alpha, sums, beta, leaks, emissions, frames, ending, final, restart, parts, arrivals, *arcs,
            max_frames, states, pdfs, BACKWARD=backward, PROGRAMS=block, launch_cooperative_grid=True, **tile,
        )  # fmt: skip

    alpha[0] = initial[:, None]
    sums[0] = initial.sum()
    run_frames(tables.by_target, backward=False)
    last = alpha.gather(0, frames.expand(1, states, lanes))[0] / sums.gather(0, frames[None])
    last = torch.where(last >= _NEGLIGIBLE.value, last, 0) + restart[:, None]
    ending.copy_((last * final[:, None]).sum(0))
    total = torch.where(times <= frames, sums, 1).double().log().sum(0) + ending.double().log()

    beta[-1] = torch.where((frames == max_frames) & (last > 0) & (ending > 0), final[:, None] / ending, 0)
    leaks[-1] = (restart[:, None] * beta[-1]).sum(0)
    run_frames(tables.by_source, backward=True)
    if max_frames:
        slices = len(tables.by_pdf[0])
        gamma = torch.zeros_like(emissions)
        _occupations[slices * max_frames,](
            alpha, sums, beta, leaks, emissions, restart, gamma, *tables.by_pdf, states, pdfs, slices, **tile
        )
        posteriors.copy_(gamma[..., :batch].permute(2, 0, 1))
    return total[:batch] + peaks.double().sum((1, 2))


def denominator(outputs: Tensor, frames: Tensor, graph: Graph, leak: float) -> tuple[Tensor, Tensor]:
    """Return the (B) log-likelihoods and the (B, T, pdfs) posteriors."""
    if outputs.dtype != torch.float32:
        raise ValueError("LF-MMI has no float64 kernel on a GPU: use float32, or the CPU")
    totals = outputs.new_empty(len(outputs), dtype=torch.float64)
    posteriors = torch.empty_like(outputs)
    for start in range(0, len(outputs), _MOST_LANES):
        part = slice(start, start + _MOST_LANES)
        totals[part] = _forward_backward(outputs[part], frames[part], graph, leak, posteriors[part])
    return totals, posteriors
