"""An affine layer that a CPU trains one utterance at a time, so that it multiplies no padding.

Speed perturbation makes about a seventh of a batch padding, even where its utterances were of one length.
"""

from typing import Any

import torch
from torch import Tensor

# With less work than this for an utterance, the loop over the utterances costs more than the padding does.
_FEWEST_WEIGHTS = 2**15
_FEWEST_FRAMES_A_THREAD = 128


def unpadded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
    """Return `F.linear(x, weight, bias)` on the real frames of x (B, T, C). The caller must ignore the other frames.

    `mask` (B, T, 1) is 1 on the real frames, which come first in each utterance, and 0 on the padding.
    """
    lengths = mask.count_nonzero((1, 2)).tolist()
    result: Tensor = _LinearByUtterance.apply(x, weight, bias, lengths)
    return result


def skips_padding(x: Tensor, weight: Tensor) -> bool:
    """Return whether `unpadded_linear` suits this input and weight, and is faster than `F.linear` for them."""
    if not x.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    is_large = weight.numel() >= _FEWEST_WEIGHTS and x.shape[1] >= _FEWEST_FRAMES_A_THREAD * torch.get_num_threads()
    return is_large and weight.requires_grad and torch.is_grad_enabled()


class _LinearByUtterance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, lengths: list[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.lengths = lengths
        return _multiply_real_frames(x, weight.T, bias, lengths)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, _, needs_bias, _ = ctx.needs_input_grad
        grad_x = _multiply_real_frames(grad, weight, None, ctx.lengths) if needs_x else None
        grad_weight = torch.zeros_like(weight)
        grad_bias = weight.new_zeros(len(weight)) if needs_bias else None
        for row, length in enumerate(ctx.lengths):
            real_grad = grad[row, :length]
            grad_weight.addmm_(real_grad.T, x[row, :length])
            if grad_bias is not None:
                grad_bias += real_grad.sum(0)
        return grad_x, grad_weight, grad_bias, None


def _multiply_real_frames(x: Tensor, matrix: Tensor, bias: Tensor | None, lengths: list[int]) -> Tensor:
    """Return `x @ matrix + bias` on each utterance's real frames, and 0 on its padding."""
    result = x.new_empty(*x.shape[:2], matrix.shape[1])
    for row, length in enumerate(lengths):
        if bias is None:
            torch.mm(x[row, :length], matrix, out=result[row, :length])
        else:
            torch.addmm(bias, x[row, :length], matrix, out=result[row, :length])
        result[row, length:] = 0
    return result
