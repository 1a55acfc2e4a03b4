"""Kaldi's running estimate of a covariance, as a matrix of low rank plus a multiple of the identity."""

from typing import NamedTuple

import torch
from torch import Tensor

_SMOOTHING = 4.0  # Kaldi's α
_ABSOLUTE_FLOOR = 1e-10  # Kaldi's ε
_RELATIVE_FLOOR = 5e-4  # Kaldi's δ
_LARGEST_CONDITION = 1e8  # of a Gram matrix whose eigenvectors in float64 still give rows orthonormal to 1e-8


class Covariance(NamedTuple):
    """A stack of estimates F = Rᵀ diag(d) R + ρI of the uncentred covariance of some rows X, in float64.

    Attributes:
        basis: R, of shape (stack, rank, columns), whose rows are orthonormal.
        excess: d, of shape (stack, rank): by how much the variance along each row of R exceeds ρ.
        residual: ρ, of shape (stack, 1): the variance in all other directions.
    """

    basis: Tensor
    excess: Tensor
    residual: Tensor

    @classmethod
    def initial(cls, count: int, rank: int, columns: int, device: torch.device) -> "Covariance":
        """Return Kaldi's starting point, in which each column belongs to one row of the basis."""
        row = torch.arange(rank, device=device)[:, None]
        column = torch.arange(columns, device=device)
        pattern = (column % max(rank, 1) == row).double() + 0.1 * (column == row).double()
        basis = pattern / torch.linalg.vector_norm(pattern, dim=1, keepdim=True)
        excess = basis.new_full((count, rank), _ABSOLUTE_FLOOR)
        return cls(basis.repeat(count, 1, 1), excess, basis.new_full((count, 1), _ABSOLUTE_FLOOR))

    def damping(self) -> Tensor:
        """Return the fraction (stack, rank) of each direction of the basis that preconditioning removes."""
        columns = self.basis.shape[2]
        smoothed = self.residual * (1 + _SMOOTHING) + self.excess.sum(1, keepdim=True) * (_SMOOTHING / columns)
        return self.excess / (self.excess + smoothed)

    def updated(self, product: Tensor, trace: Tensor, weight: Tensor) -> "Covariance":
        """Return the estimates after one step of subspace iteration on weight × C + (1 − weight) × F.

        Args:
            product: R C, of the basis's shape, where C = XᵀX / N is the covariance of the new rows.
            trace: The trace of C, of shape (stack, 1).
            weight: The share of the new rows in the estimate, of shape (stack, 1).
        """
        _, rank, columns = self.basis.shape
        kept = 1 - weight
        old_product = (kept * (self.excess + self.residual))[..., None] * self.basis
        variances, basis = _singular_values_and_rows(old_product.addcmul_(weight[..., None], product))
        variances = torch.maximum(variances, kept * self.residual)
        total = weight * trace + kept * (columns * self.residual + self.excess.sum(1, keepdim=True))
        residual = (total - variances.sum(1, keepdim=True)) / (columns - rank)
        floor = (_RELATIVE_FLOOR * variances.amax(1, keepdim=True)).clamp(min=_ABSOLUTE_FLOOR)
        return Covariance(basis, torch.maximum(variances - residual, floor), torch.maximum(residual, floor))


def _singular_values_and_rows(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the singular values and the right singular vectors of a stack of wide matrices. This waits for a GPU."""
    squares, left = torch.linalg.eigh(matrices @ matrices.mT)  # several times faster than an SVD
    if (squares[:, 0] * _LARGEST_CONDITION > squares[:, -1]).all():
        values = squares.sqrt()
        return values, (left / values[:, None]).mT @ matrices
    _, values, rows = torch.linalg.svd(matrices, full_matrices=False)
    return values, rows
