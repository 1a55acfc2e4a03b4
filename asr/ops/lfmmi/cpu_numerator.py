"""The numerator as a numba kernel in float64, one utterance at a time."""

import math

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops._threads import run_in_threads
from asr.ops.lfmmi.graph import GraphBatch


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
    totals = np.empty(len(outputs))
    posteriors = torch.zeros_like(outputs)

    def sum_utterance(b: int) -> None:
        own_outputs = outputs[b, : int(frames[b])].numpy()
        totals[b] = _numerator(own_outputs, **batch.graphs[b].arrays(), posteriors=posteriors[b].numpy())

    run_in_threads(sum_utterance, range(len(outputs)))
    return torch.from_numpy(totals), posteriors
