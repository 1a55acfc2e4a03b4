"""Muon's orthogonalisation: a few steps of an iteration that drives all singular values of a matrix toward 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SMALL = 2**16  # multiplications in one product; up to here, even slow bf16 costs no more than converting it


def orthogonalized(matrices: Tensor, coefficients: Sequence[float], steps: int, eps: float, bf16: bool) -> Tensor:
    """Return a matrix, or each of a stack of them, with its singular vectors kept and its singular values near 1.

    With `bf16`, every product is rounded to that type. A device without bf16 instructions is many times faster at
    float32, so it multiplies the same numbers in float32 and rounds the results, which is what those instructions do.
    """
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.bfloat16() if bf16 else matrices
    x = x.mT if tall else x
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=eps)
    rows, columns = x.shape[-2:]
    imitating = bf16 and rows * rows * columns > _SMALL and not _multiplies_bf16(x.device)
    if imitating:
        x = x.float()

    def rounded(product: Tensor) -> Tensor:
        return product.copy_(product.bfloat16()) if imitating else product

    a, b, c = coefficients
    add_product = torch.addmm if x.dim() == 2 else torch.baddbmm
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(steps):
            gram = rounded(x @ x.mT)
            polynomial = rounded(add_product(gram, gram, gram, beta=b, alpha=c))
            x = rounded(add_product(x, polynomial, x, beta=a))
    return x.mT if tall else x


def _multiplies_bf16(device: torch.device) -> bool:
    # asr.devices knows this too, but needs packages that asr.optim does without.
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
