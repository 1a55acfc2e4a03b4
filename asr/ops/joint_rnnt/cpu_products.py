"""The joint's matrix products on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_MKL_AND_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `torch.nn.functional.linear` does for a matrix `x`, with no gradient.

    torch gives float32 products to MKL, which reaches under half of oneDNN's speed on AMD's processors. So these go to
    oneDNN, through the operator that `torch.compile` uses for it. Products in bf16 get there by themselves.
    """
    if x.dtype == torch.float32 and _HAS_MKL_AND_ONEDNN and torch.backends.mkldnn.enabled:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
