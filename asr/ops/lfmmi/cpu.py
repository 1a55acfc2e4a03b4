"""numba kernels in float64, one utterance at a time on each of torch's threads."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.lfmmi.graph import Graph, GraphBatch

_NEGLIGIBLE = 1e-250  # a state's share; below it the backward pass could overflow


def _each_utterance(
    outputs: Tensor, frames: Tensor, work: Callable[[int, int, NDArray], float]
) -> tuple[Tensor, Tensor]:
    posteriors = torch.zeros_like(outputs)
    jobs = range(len(outputs)), frames.tolist(), posteriors.numpy()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        totals = list((pool.map if torch.get_num_threads() > 1 else map)(work, *jobs))
    return torch.tensor(totals, dtype=torch.float64), posteriors


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _denominator(
    emissions: NDArray, bounds: NDArray, source: NDArray, pdf: NDArray, probability: NDArray,
    initial: NDArray, final: NDArray, restart: NDArray, posteriors: NDArray,
) -> float:  # fmt: skip
    """Arcs are sorted by their target: those of state j lie in bounds[j]:bounds[j + 1]."""
    frames, states = len(emissions), len(initial)
    alpha, sums = np.empty((frames + 1, states)), np.empty(frames + 1)
    alpha[0] = initial
    for t in range(frames + 1):
        row = alpha[t]
        sums[t] = row.sum()
        if sums[t] == 0:
            return -math.inf
        scale = 1 / sums[t]
        for j in range(states):
            share = row[j] * scale
            row[j] = restart[j] + (0.0 if share < _NEGLIGIBLE else share)
        if t < frames:
            emit = emissions[t]
            for j in range(states):
                arrived = 0.0
                for arc in range(bounds[j], bounds[j + 1]):
                    arrived += row[source[arc]] * (probability[arc] * emit[pdf[arc]])
                alpha[t + 1, j] = arrived
    ending = (alpha[frames] * final).sum()
    if ending == 0:
        return -math.inf
    beta, earlier, gamma = final / ending, np.empty(states), np.empty(emissions.shape[1])
    for t in range(frames - 1, -1, -1):
        row, emit, leaked = alpha[t], emissions[t], 0.0
        for j in range(states):
            beta[j] = 0.0 if alpha[t + 1, j] == 0 else beta[j]
            leaked += restart[j] * beta[j]
        earlier[:], gamma[:] = 0, 0
        for j in range(states):
            after = (beta[j] + leaked) / sums[t + 1]
            for arc in range(bounds[j], bounds[j + 1]):
                onward = probability[arc] * emit[pdf[arc]] * after
                earlier[source[arc]] += onward
                gamma[pdf[arc]] += row[source[arc]] * onward
        for p in range(len(gamma)):
            posteriors[t, p] = gamma[p]
        beta, earlier = earlier, beta
    return np.log(sums).sum() + math.log(ending)


def denominator(outputs: Tensor, frames: Tensor, graph: Graph, leak: float) -> tuple[Tensor, Tensor]:
    if "cpu" not in graph._derived:
        order = np.argsort(graph.target, kind="stable")
        indices = (
            np.searchsorted(graph.target[order], np.arange(graph.states + 1)),
            graph.source[order],
            graph.pdf[order],
        )
        weights = graph.weight[order], graph.initial, graph.final
        # Unsigned, so that numba does not test each index for a negative one.
        graph._derived["cpu"] = *(x.astype(np.uint32) for x in indices), *(np.exp(x, dtype=np.float64) for x in weights)
    restart, peaks = leak * graph.occupancy(), outputs.amax(2, keepdim=True).double()
    emissions = (outputs - peaks).exp_().numpy()

    def work(b: int, length: int, posteriors: NDArray) -> float:
        total = _denominator(emissions[b, :length], *graph._derived["cpu"], restart, posteriors)  # type: ignore[call-arg]
        return total + float(peaks[b, :length].sum())

    return _each_utterance(outputs, frames, work)


@numba.njit(cache=True, nogil=True, inline="always")
def _log_add(a: float, b: float) -> float:
    low, high = (a, b) if a < b else (b, a)
    return high if low == -math.inf or low < high - 40 else high + math.log1p(math.exp(low - high))


@numba.njit(cache=True, nogil=True)
def _numerator(
    outputs: NDArray, source: NDArray, target: NDArray, pdf: NDArray, weight: NDArray,
    initial: NDArray, final: NDArray, posteriors: NDArray,
) -> float:  # fmt: skip
    frames, states = len(outputs), len(initial)
    alpha = np.full((frames + 1, states), -math.inf)
    alpha[0] = initial
    for t in range(frames):
        for arc in range(len(source)):
            through = alpha[t, source[arc]] + weight[arc] + outputs[t, pdf[arc]]
            alpha[t + 1, target[arc]] = _log_add(alpha[t + 1, target[arc]], through)
    total = -math.inf
    for j in range(states):
        total = _log_add(total, alpha[frames, j] + final[j])
    if total == -math.inf:
        return total
    # Posteriors flow back from the end, each state's divided among the arcs into it. Most are too small to follow.
    held, earlier = np.exp(alpha[frames] + final - total), np.empty(states)
    for t in range(frames - 1, -1, -1):
        earlier[:] = 0
        for arc in range(len(source)):
            if not held[target[arc]] < 1e-20:
                through = alpha[t, source[arc]] + weight[arc] + outputs[t, pdf[arc]]
                share = held[target[arc]] * math.exp(through - alpha[t + 1, target[arc]])
                earlier[source[arc]] += share
                posteriors[t, pdf[arc]] += share
        held, earlier = earlier, held
    return total


def numerator(outputs: Tensor, frames: Tensor, batch: GraphBatch) -> tuple[Tensor, Tensor]:
    def work(b: int, length: int, posteriors: NDArray) -> float:
        return _numerator(outputs[b, :length].numpy(), **batch.graphs[b].arrays(), posteriors=posteriors)

    return _each_utterance(outputs, frames, work)
