"""numba kernels. The softmax stays with torch, whose exponential is vectorised."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.joint_rnnt.dropout import MIX_A, MIX_B, UNIT_STRIDE, drop_threshold
from asr.ops.joint_rnnt.lattice import Lattice


def _rows(tensor: Tensor) -> NDArray:
    return tensor.detach().flatten(0, 1).numpy()


@numba.njit(cache=True, nogil=True)
def _hidden(
    enc: NDArray, pred: NDArray, enc_row: NDArray, pred_row: NDArray, key: NDArray, threshold: int, out: NDArray
) -> None:
    zero = out.dtype.type(0)
    for cell in range(out.shape[0]):
        left, right, row = enc[enc_row[cell]], pred[pred_row[cell]], out[cell]
        for h in range(row.size):
            value = left[h] + right[h]
            row[h] = zero if value < 0 else value  # in this order a NaN passes through
        if threshold:
            for h in range(row.size):
                x = np.uint32(key[cell] + h * UNIT_STRIDE)
                x = np.uint32(np.uint32(x ^ (x >> np.uint32(16))) * np.uint32(MIX_A))
                x = np.uint32(np.uint32(x ^ (x >> np.uint32(15))) * np.uint32(MIX_B))
                x = np.uint32(x ^ (x >> np.uint32(15)))
                row[h] = row[h] if np.int32(x >> np.uint32(8)) >= np.int32(threshold) else zero


def hidden_layer(enc: Tensor, pred: Tensor, lattice: Lattice, cells: slice, dropout: float) -> Tensor:
    out = enc.new_empty(cells.stop - cells.start, enc.shape[2])
    enc_row, pred_row, key = (x[cells].numpy() for x in (lattice.enc_row, lattice.pred_row, lattice.key))
    _hidden(_rows(enc), _rows(pred), enc_row, pred_row, key, drop_threshold(dropout), out.numpy())
    return out.mul_(1 / (1 - dropout)) if dropout else out


def arc_scores(logits: Tensor, label: Tensor, blank: int, blank_score: Tensor, label_score: Tensor) -> None:
    log_probs = logits.log_softmax(1)
    blank_score.copy_(log_probs[:, blank])
    label_score.copy_(log_probs.gather(1, label[:, None])[:, 0])


@numba.njit(cache=True, nogil=True)
def _forward_backward(
    label_frames: int,
    blank: NDArray, label: NDArray, starts: NDArray, frames: NDArray, widths: NDArray, alpha: NDArray, beta: NDArray,
) -> None:  # fmt: skip
    for b in range(starts.size):
        start, length, width = starts[b], frames[b], widths[b]
        hop = 1 + label_frames * width  # from a cell to the one that its label leads to
        for t in range(length):
            for u in range(width):
                i = start + t * width + u
                by_blank = alpha[i - width] + blank[i - width] if t else -np.inf if u else 0.0
                by_label = alpha[i - hop] + label[i - hop] if u and t >= label_frames else -np.inf
                alpha[i] = np.logaddexp(by_blank, by_label)
        for t in range(length - 1, -1, -1):
            for u in range(width - 1, -1, -1):
                i, left = start + t * width + u, width - 1 - u
                after_blank = beta[i + width] if t + 1 < length else -np.inf if left else 0.0
                after_label = beta[i + hop] if left and t + label_frames < length else 0.0 if left == 1 else -np.inf
                beta[i] = np.logaddexp(after_blank + blank[i], after_label + label[i])


def forward_backward(scores: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor]:
    alpha, beta = torch.empty(2, lattice.size, dtype=torch.float64)
    arrays = scores[0], scores[1], lattice.starts, lattice.frames, lattice.widths, alpha, beta
    _forward_backward(int(lattice.monotonic), *(x.numpy() for x in arrays))
    return alpha, beta


@numba.njit(cache=True, nogil=True)
def _logit_gradient(probs: NDArray, label: NDArray, blank: int, by_blank: NDArray, by_label: NDArray) -> None:
    zero = probs.dtype.type(0)
    for cell in range(probs.shape[0]):
        row, visits = probs[cell], by_blank[cell] + by_label[cell]
        for v in range(row.size):
            row[v] *= visits
        row[blank] -= by_blank[cell]
        row[label[cell]] -= by_label[cell]
        for v in range(row.size):
            # Most cells are almost never visited, and subnormal numbers slow the products tenfold.
            row[v] = zero if abs(row[v]) < 1e-30 else row[v]


def logit_gradient(logits: Tensor, label: Tensor, blank: int, by_blank: Tensor, by_label: Tensor) -> Tensor:
    probs = logits.softmax(1)
    _logit_gradient(probs.numpy(), label.numpy(), blank, by_blank.numpy(), by_label.numpy())
    return probs


@numba.njit(cache=True, nogil=True)
def _scatter(
    d_hidden: NDArray,
    hidden: NDArray,
    enc_row: NDArray,
    pred_row: NDArray,
    scale: float,
    d_enc: NDArray,
    d_pred: NDArray,
) -> None:
    zero, factor = hidden.dtype.type(0), hidden.dtype.type(scale)
    for cell in range(hidden.shape[0]):
        left, right = d_enc[enc_row[cell]], d_pred[pred_row[cell]]
        for h in range(left.size):
            value = d_hidden[cell, h] * (factor if hidden[cell, h] > 0 else zero)
            left[h] += value
            right[h] += value


def scatter(
    d_hidden: Tensor, hidden: Tensor, lattice: Lattice, cells: slice, scale: float, d_enc: Tensor, d_pred: Tensor
) -> None:
    enc_row, pred_row = lattice.enc_row[cells].numpy(), lattice.pred_row[cells].numpy()
    _scatter(d_hidden.numpy(), hidden.numpy(), enc_row, pred_row, scale, _rows(d_enc), _rows(d_pred))
