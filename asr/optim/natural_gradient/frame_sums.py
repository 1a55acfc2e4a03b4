"""The sums of squares over a layer's real frames, from which the preconditioned gradient gets its size."""

from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops import kernels
from asr.optim.natural_gradient.rows import Rows

# The kernel saves a dozen torch calls, but has only one thread, so torch is faster on more elements than this.
_LARGEST_FOR_KERNEL = 2**20

_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


class Probed(NamedTuple):
    """Some rows X, and B Xᵀ for the probe B of their preconditioner."""

    rows: Rows
    probed: Tensor


def add_frame_sums(totals: Tensor, inputs: Probed, derivatives: Probed, has_bias: bool, real: Tensor | None) -> Tensor:
    """Add N, ‖X‖² and ‖X Bᵀ‖² of the inputs and then of the derivatives to `totals` (6), and return the mask.

    Without a mask of the `real` frames, they are those whose derivative is not all zeros.
    """
    x = inputs.rows.frames
    g = derivatives.rows.frames
    suits_kernel = x.is_cpu and x.dtype == torch.float32 and 0 < x.numel() + g.numel() <= _LARGEST_FOR_KERNEL
    if suits_kernel and real is None and kernels.body_name("optimizer", x.device) == "cpu":
        arrays = _array(x), _array(inputs.probed), _array(g), _array(derivatives.probed)
        return torch.from_numpy(_add_sums(totals.numpy(), *arrays, has_bias, *inputs.rows.splicing))
    derivative_norms = derivatives.rows.norms()
    real = (derivative_norms != 0 if real is None else real).to(x.dtype)
    input_norms = inputs.rows.norms().hypot_(real) if has_bias else inputs.rows.norms()
    probed_inputs, probed_derivatives = (torch.linalg.vector_norm(side.probed, dim=0) for side in (inputs, derivatives))
    norms = torch.stack([real, input_norms, probed_inputs, real, derivative_norms, probed_derivatives])
    totals.addmv_(norms.double().square_(), real.double())
    return real


def _array(tensor: Tensor) -> NDArray:
    return tensor.contiguous().numpy()


@_kernel
def _row_squares(matrix: NDArray) -> NDArray:
    squares = np.empty(len(matrix), np.float32)
    for row in range(len(matrix)):
        total = np.float32(0)
        for column in range(matrix.shape[1]):
            total += matrix[row, column] * matrix[row, column]
        squares[row] = total
    return squares


@_kernel
def _column_squares(matrix: NDArray) -> NDArray:
    squares = np.zeros(matrix.shape[1], np.float32)
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            squares[column] += matrix[row, column] * matrix[row, column]
    return squares


@_kernel
def _add_sums(
    totals: NDArray, x: NDArray, probed_x: NDArray, g: NDArray, probed_g: NDArray, has_bias: bool, length: int,
    dilation: int,
) -> NDArray:  # fmt: skip
    """Do `add_frame_sums`. With a `dilation`, x is still to be spliced, within sequences of `length` frames."""
    x_squares = _row_squares(x)
    probed_x_squares = _column_squares(probed_x)
    g_squares = _row_squares(g)
    probed_g_squares = _column_squares(probed_g)
    real = np.zeros(len(g), np.float32)
    for row in range(len(g)):
        if g_squares[row] == 0:
            continue
        real[row] = 1
        totals[0] += 1
        totals[1] += np.float64(x_squares[row]) + has_bias
        if dilation and row % length >= dilation:
            totals[1] += x_squares[row - dilation]
        if dilation and row % length + dilation < length:
            totals[1] += x_squares[row + dilation]
        totals[2] += probed_x_squares[row]
        totals[3] += 1
        totals[4] += g_squares[row]
        totals[5] += probed_g_squares[row]
    return real
