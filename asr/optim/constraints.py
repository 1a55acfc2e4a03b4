"""Constraints that follow a step."""

import torch
from torch import Tensor


def semi_orthogonal(weights: Tensor) -> Tensor:
    """Apply one iteration of Kaldi's semi-orthogonal constraint to a stack (count, out, in, ...) of weights.

    It moves each matrix M toward M Mᵀ = σ² I. The scale floats: σ² is chosen so that the move is orthogonal to M.
    """
    matrices = weights.flatten(2)
    tall = matrices.shape[1] > matrices.shape[2]
    m = matrices.mT if tall else matrices
    gram = m @ m.mT
    trace = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    scale = gram.square().sum((1, 2), keepdim=True) / trace
    unevenness = m.shape[1] * scale / trace  # 1 for a semi-orthogonal matrix, and more for any other
    # Far from the goal, the full speed could diverge.
    speed = torch.where(unevenness > 1.1, 0.125 / 4, torch.where(unevenness > 1.02, 0.125 / 2, 0.125))
    m = torch.where(scale > 0, m - 4 * speed * (gram @ m / scale - m), m)
    return (m.mT if tall else m).reshape(weights.shape)
