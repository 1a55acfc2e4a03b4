"""Turns a chunk's logits into its cells' scores, and their posteriors into the logits' gradient.

The softmax is left to torch, whose exponential is vectorised.
"""

import numba
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.joint_rnnt.cpu_hidden import Chunk
from asr.ops.joint_rnnt.cpu_lattice import Lattices
from asr.ops.joint_rnnt.topology import BLANK, FIRST_DURATION, LABEL


def store_scores(logits: Tensor, chunk: Chunk, lattices: Lattices, scores: Tensor) -> None:
    """Fill the chunk's cells in `scores` (B, T, U + 1, S) with the log-probabilities of blank, label and durations."""
    topology = lattices.topology
    count = len(chunk.cells)
    tokens = topology.tokens(logits.shape[1])
    by_cell = scores.flatten(0, 2).numpy()
    log_probs = logits[:count, :tokens].log_softmax(1, dtype=scores.dtype)
    _pick(log_probs.numpy(), chunk.cells, lattices.next_label[chunk.pred_rows], topology.blank, by_cell)
    if topology.durations:
        by_cell[chunk.cells, FIRST_DURATION:] = logits[:count, tokens:].log_softmax(1, dtype=scores.dtype).numpy()


@numba.njit(cache=True, nogil=True)
def _pick(log_probs: NDArray, cells: NDArray, labels: NDArray, blank: int, scores: NDArray) -> None:
    for i in range(cells.size):
        scores[cells[i], BLANK] = log_probs[i, blank]
        scores[cells[i], LABEL] = log_probs[i, labels[i]]


def logit_gradient(logits: Tensor, chunk: Chunk, lattices: Lattices, taken: Tensor, d_bias: Tensor) -> Tensor:
    """Overwrite a chunk's logits with their gradient, return it, and add its sum to `d_bias`.

    `taken` (B, T, U + 1, S) holds the posterior of each score, times the gradient of its utterance's loss.
    """
    topology = lattices.topology
    count = len(chunk.cells)
    tokens = topology.tokens(logits.shape[1])
    taken = taken.flatten(0, 2).index_select(0, torch.from_numpy(chunk.cells))
    gradient = logits[:count, :tokens].softmax(1, dtype=taken.dtype)
    _token_gradient(gradient.numpy(), lattices.next_label[chunk.pred_rows], topology.blank, taken.numpy())
    logits[:count, :tokens] = gradient
    d_bias[:tokens] += gradient.sum(0)
    if topology.durations:
        by_duration = taken[:, FIRST_DURATION:]
        gradient = logits[:count, tokens:].softmax(1, dtype=taken.dtype) * by_duration.sum(1, True) - by_duration
        logits[:count, tokens:] = gradient
        d_bias[tokens:] += gradient.sum(0)
    logits[count:] = 0
    return logits


@numba.njit(cache=True, nogil=True)
def _token_gradient(probs: NDArray, labels: NDArray, blank: int, taken: NDArray) -> None:
    zero = probs.dtype.type(0)
    tiny = probs.dtype.type(1e-30)  # subnormal numbers would slow the products tenfold
    for i in range(probs.shape[0]):
        row = probs[i]
        visits = taken[i, BLANK] + taken[i, LABEL]
        for v in range(row.size):
            value = row[v] * visits
            row[v] = zero if abs(value) < tiny else value
        row[blank] -= taken[i, BLANK]
        row[labels[i]] -= taken[i, LABEL]
