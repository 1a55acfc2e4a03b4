"""The numba kernels of the transducer loss. The softmax is left to torch, whose exponential is vectorised."""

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
        from_enc = enc[enc_row[cell]]
        from_pred = pred[pred_row[cell]]
        row = out[cell]
        for h in range(row.size):
            value = from_enc[h] + from_pred[h]
            row[h] = zero if value < 0 else value  # in this order a NaN passes through
        if threshold:  # dropout, by the hash of `asr.ops.joint_rnnt.dropout.mix`
            for h in range(row.size):
                x = np.uint32(key[cell] + h * UNIT_STRIDE)
                x = np.uint32(np.uint32(x ^ (x >> np.uint32(16))) * np.uint32(MIX_A))
                x = np.uint32(np.uint32(x ^ (x >> np.uint32(15))) * np.uint32(MIX_B))
                x = np.uint32(x ^ (x >> np.uint32(15)))
                row[h] = row[h] if np.int32(x >> np.uint32(8)) >= np.int32(threshold) else zero


def hidden_layer(enc: Tensor, pred: Tensor, lattice: Lattice, cells: slice, dropout: float) -> Tensor:
    """Return the joint network's hidden layer (cells, H) for a chunk of cells, after the ReLU and dropout."""
    out = enc.new_empty(cells.stop - cells.start, enc.shape[2])
    enc_row, pred_row, key = (x[cells].numpy() for x in (lattice.enc_row, lattice.pred_row, lattice.key))
    _hidden(_rows(enc), _rows(pred), enc_row, pred_row, key, drop_threshold(dropout), out.numpy())
    return out.mul_(1 / (1 - dropout)) if dropout else out


def arc_scores(logits: Tensor, label: Tensor, blank: int, blank_score: Tensor, label_score: Tensor) -> None:
    """Fill `blank_score` and `label_score` with the log-probabilities of the two arcs that leave each cell."""
    log_probs = logits.log_softmax(1)
    blank_score.copy_(log_probs[:, blank])
    label_score.copy_(log_probs.gather(1, label[:, None])[:, 0])


@numba.njit(cache=True, nogil=True)
def _forward_backward(
    label_frames: int,  # the frames that a label moves on by: 1 in a monotonic lattice, and otherwise 0
    blank: NDArray, label: NDArray, starts: NDArray, frames: NDArray, widths: NDArray, alpha: NDArray, beta: NDArray,
) -> None:  # fmt: skip
    for b in range(starts.size):
        start = starts[b]
        length = frames[b]
        width = widths[b]
        hop = 1 + label_frames * width  # from a cell to the one that its label leads to
        for t in range(length):
            for u in range(width):
                i = start + t * width + u
                if t > 0:
                    by_blank = alpha[i - width] + blank[i - width]
                elif u == 0:
                    by_blank = 0.0  # every path starts here
                else:
                    by_blank = -np.inf
                by_label = alpha[i - hop] + label[i - hop] if u > 0 and t >= label_frames else -np.inf
                alpha[i] = np.logaddexp(by_blank, by_label)
        for t in range(length - 1, -1, -1):
            for u in range(width - 1, -1, -1):
                i = start + t * width + u
                labels_left = width - 1 - u
                if t + 1 < length:
                    after_blank = beta[i + width]
                elif labels_left == 0:
                    after_blank = 0.0  # the path ends with this blank
                else:
                    after_blank = -np.inf
                if labels_left > 0 and t + label_frames < length:
                    after_label = beta[i + hop]
                elif labels_left == 1:
                    after_label = 0.0  # a monotonic path ends with this label
                else:
                    after_label = -np.inf
                beta[i] = np.logaddexp(after_blank + blank[i], after_label + label[i])


def forward_backward(scores: Tensor, lattice: Lattice) -> tuple[Tensor, Tensor]:
    """Return alpha and beta: the log-probabilities of reaching each cell, and of finishing from it."""
    alpha, beta = torch.empty(2, lattice.size, dtype=torch.float64)
    arrays = scores[0], scores[1], lattice.starts, lattice.frames, lattice.widths, alpha, beta
    _forward_backward(int(lattice.monotonic), *(x.numpy() for x in arrays))
    return alpha, beta


@numba.njit(cache=True, nogil=True)
def _logit_gradient(probs: NDArray, label: NDArray, blank: int, by_blank: NDArray, by_label: NDArray) -> None:
    zero = probs.dtype.type(0)
    for cell in range(probs.shape[0]):
        row = probs[cell]
        visits = by_blank[cell] + by_label[cell]
        for v in range(row.size):
            row[v] *= visits
        row[blank] -= by_blank[cell]
        row[label[cell]] -= by_label[cell]
        for v in range(row.size):
            # Most cells are almost never visited, and subnormal numbers slow the products tenfold.
            row[v] = zero if abs(row[v]) < 1e-30 else row[v]


def logit_gradient(logits: Tensor, label: Tensor, blank: int, by_blank: Tensor, by_label: Tensor) -> Tensor:
    """Return the gradient of a chunk's logits, given the posteriors of each cell's blank arc and label arc."""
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
    zero = hidden.dtype.type(0)
    factor = hidden.dtype.type(scale)
    for cell in range(hidden.shape[0]):
        to_enc = d_enc[enc_row[cell]]
        to_pred = d_pred[pred_row[cell]]
        for h in range(to_enc.size):
            value = d_hidden[cell, h] * (factor if hidden[cell, h] > 0 else zero)
            to_enc[h] += value
            to_pred[h] += value


def scatter(
    d_hidden: Tensor, hidden: Tensor, lattice: Lattice, cells: slice, scale: float, d_enc: Tensor, d_pred: Tensor
) -> None:
    """Take the hidden layer's gradient back through dropout and the ReLU, and add it to `d_enc` and `d_pred`."""
    enc_row = lattice.enc_row[cells].numpy()
    pred_row = lattice.pred_row[cells].numpy()
    _scatter(d_hidden.numpy(), hidden.numpy(), enc_row, pred_row, scale, _rows(d_enc), _rows(d_pred))
