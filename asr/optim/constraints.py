"""Constraints that follow a step."""

import torch
from torch import Tensor


def semi_orthogonal(weights: Tensor) -> Tensor:
    """One iteration of Kaldi's constraint with floating scale, for a stack (count, out, in, ...) of weights.

    It moves each matrix M toward M Mᵀ = σ² I, where σ² is chosen so that the move is orthogonal to M.
    """
    matrices = weights.flatten(2)
    tall = matrices.shape[1] > matrices.shape[2]
    m = matrices.mT if tall else matrices
    q = m @ m.mT
    trace = q.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    scale = q.square().sum((1, 2), keepdim=True) / trace
    unevenness = m.shape[1] * scale / trace
    # Far from the goal, the full speed could diverge.
    speed = torch.where(unevenness > 1.1, 0.125 / 4, torch.where(unevenness > 1.02, 0.125 / 2, 0.125))
    m = torch.where(scale > 0, m - 4 * speed * (q @ m / scale - m), m)
    return (m.mT if tall else m).reshape(weights.shape)
