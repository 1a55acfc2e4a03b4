"""numba kernels that compute the joint's hidden layer for a chunk of cells, and pass its gradient to the inputs."""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.joint_rnnt.dropout import MIX_A, MIX_B, UNIT_STRIDE, drop_threshold, frame_keys

_ROW_MULTIPLE = 32  # oneDNN compiles a kernel for each new shape of a product, so there should be few


class Chunk(NamedTuple):
    """Some cells, and their hidden layer."""

    cells: NDArray  # their indices in the flattened (B, T, U + 1)
    enc_rows: NDArray  # in the flattened (B, T)
    pred_rows: NDArray  # in the flattened (B, U + 1)
    hidden: Tensor  # has a row for each cell, and then rows of zeros up to a multiple of _ROW_MULTIPLE


def _rows(tensor: Tensor) -> NDArray:
    """View a tensor as a matrix for numba, which has no bf16 and so gets its bits as uint16."""
    matrix = tensor.detach().flatten(0, -2)
    return (matrix.view(torch.uint16) if matrix.dtype == torch.bfloat16 else matrix).numpy()


def _read(stored: Any) -> Any:
    """Return the number that an element of `_rows` stands for. This works only inside a kernel."""
    raise NotImplementedError


@overload(_read, strict=False)
def _read_by_type(stored: Any) -> Any:
    if stored == numba.uint16:
        return lambda stored: np.uint32(np.uint32(stored) << np.uint32(16)).view(np.float32)
    return lambda stored: stored


def _rounded_for(row: Any, value: Any) -> Any:
    """Return the element that stands for `value` in a row of `_rows`. This works only inside a kernel."""
    raise NotImplementedError


@overload(_rounded_for, strict=False)
def _rounded_by_type(row: Any, value: Any) -> Any:
    def to_bf16(row: Any, value: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        to_even = (bits >> np.uint32(16)) & np.uint32(1)
        return np.uint16(np.uint32(bits + np.uint32(0x7FFF) + to_even) >> np.uint32(16))

    return to_bf16 if row.dtype == numba.uint16 else lambda row, value: value


@numba.njit(cache=True, nogil=True)
def _mix(value: Any) -> np.uint32:
    """Compute the hash of `asr.ops.joint_rnnt.dropout.mix`."""
    x = np.uint32(value)
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(16))) * np.uint32(MIX_A))
    x = np.uint32(np.uint32(x ^ (x >> np.uint32(15))) * np.uint32(MIX_B))
    return np.uint32(x ^ (x >> np.uint32(15)))


@numba.njit(cache=True, nogil=True)
def _hidden(
    enc: NDArray, pred: NDArray, keys: NDArray, max_frames: int, columns: int, threshold: int, scale: float,
    cells: NDArray, enc_rows: NDArray, pred_rows: NDArray, out: NDArray,
) -> None:  # fmt: skip
    zero = enc.dtype.type(0)
    factor = enc.dtype.type(scale)
    units = out.shape[1]
    unit_keys = np.empty(units, np.uint32)
    factors = np.empty(units, enc.dtype)
    for h in range(units):
        unit_keys[h] = h * UNIT_STRIDE
        factors[h] = factor
    for i in range(cells.size):
        frame, u = divmod(cells[i], columns)
        enc_rows[i] = frame
        pred_rows[i] = frame // max_frames * columns + u
        from_enc = enc[frame]
        from_pred = pred[pred_rows[i]]
        row = out[i]
        if threshold:
            key = _mix(keys[frame] + u)
            # With a loop of its own for the mask, LLVM vectorises both.
            for h in range(row.size):
                draw = _mix(key + unit_keys[h]) >> np.uint32(8)
                factors[h] = factor if np.int32(draw) >= np.int32(threshold) else zero
        for h in range(row.size):
            value = (from_enc[h] + from_pred[h]) * factors[h]
            row[h] = _rounded_for(row, zero if value < 0 else value)  # in this order a NaN passes through
    out[cells.size :] = 0


class HiddenLayer:
    """Computes dropout(relu(enc + pred)) for chosen cells, in the dtype of `enc`."""

    def __init__(self, enc: Tensor, pred: Tensor, dropout: float, seed: Tensor | None) -> None:
        batch, self._max_frames, self._units = enc.shape
        wide = torch.promote_types(enc.dtype, torch.float32)
        self._columns = pred.shape[1]
        self._dtype = enc.dtype
        self._enc = _rows(enc.to(wide))
        self._pred = _rows(pred.to(wide))
        self._dropout = dropout
        self._keys = np.empty(0, np.int64)
        if seed is not None:
            keys = frame_keys(seed, torch.arange(batch)[:, None], torch.arange(self._max_frames))
            self._keys = keys.flatten().numpy()

    def chunk(self, cells: Tensor) -> Chunk:
        """Return the chunk of the cells with these indices."""
        count = len(cells)
        hidden = torch.empty(count + -count % _ROW_MULTIPLE, self._units, dtype=self._dtype)
        chunk = Chunk(cells.numpy(), np.empty(count, np.int64), np.empty(count, np.int64), hidden)
        _hidden(
            self._enc, self._pred, self._keys, self._max_frames, self._columns, drop_threshold(self._dropout),
            1 / (1 - self._dropout), chunk.cells, chunk.enc_rows, chunk.pred_rows, _rows(hidden),
        )  # fmt: skip
        return chunk


@numba.njit(cache=True, nogil=True)
def _scatter(
    d_hidden: NDArray, hidden: NDArray, enc_rows: NDArray, pred_rows: NDArray, scale: float,
    d_enc: NDArray, d_pred: NDArray,
) -> None:  # fmt: skip
    zero = d_enc.dtype.type(0)
    factor = d_enc.dtype.type(scale)
    for i in range(enc_rows.size):
        to_enc = d_enc[enc_rows[i]]
        to_pred = d_pred[pred_rows[i]]
        for h in range(to_enc.size):
            value = _read(d_hidden[i, h]) * (factor if _read(hidden[i, h]) > 0 else zero)
            to_enc[h] += value
            to_pred[h] += value


def scatter(d_hidden: Tensor, chunk: Chunk, dropout: float, d_enc: Tensor, d_pred: Tensor) -> None:
    """Take the hidden layer's gradient back through dropout and the ReLU, and add it to `d_enc` and `d_pred`."""
    scale = 1 / (1 - dropout)
    _scatter(_rows(d_hidden), _rows(chunk.hidden), chunk.enc_rows, chunk.pred_rows, scale, _rows(d_enc), _rows(d_pred))
