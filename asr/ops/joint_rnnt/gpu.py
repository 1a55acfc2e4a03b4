"""Forward and backward over chunks of cells, in Triton. Results repeat bit for bit.

The forward pass keeps five numbers a cell. The backward pass computes the logits again, but only between the first
and the last cell of each frame that paths visit more than negligibly.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from asr.ops.joint_rnnt import gpu_hidden, gpu_lattice
from asr.ops.joint_rnnt import gpu_products as products
from asr.ops.joint_rnnt.gpu_hidden import Chunk
from asr.ops.joint_rnnt.gpu_lattice import Lattices, Spans

CHUNK_BYTES = 2**30


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.float64:
        raise ValueError("joint_rnnt_loss has no float64 kernel on a GPU: use float32, or the CPU")
    return dtype


def loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int, dropout: float, seed: Tensor | None, monotonic: bool,
) -> Tensor:  # fmt: skip
    lattices = gpu_lattice.pack(enc, targets, frames, labels, len(weight), blank, monotonic)
    return _Loss.apply(enc, pred, weight, bias.float().contiguous(), lattices, blank, dropout, seed)


def _capacity(lattices: Lattices, bytes_a_row: int) -> int:
    multiple = gpu_hidden.ROW_MULTIPLE
    return multiple * min(triton.cdiv(lattices.size, multiple), max(1, CHUNK_BYTES // (multiple * bytes_a_row)))


def _chunks(
    spans: Spans, capacity: int, enc: Tensor, pred: Tensor, lattices: Lattices, dropout: float, seed: Tensor | None
) -> Iterator[Chunk]:
    """Enough for every cell, in one buffer. The kernels of a chunk past the end of `spans` return at once."""
    hidden, listed = products.empty_matrix(enc, capacity, enc.shape[2]), spans.ends[-1, -1]
    cells, labels = (enc.new_empty(capacity, dtype=dtype) for dtype in (torch.int64, torch.int32))
    for first in range(0, lattices.size, capacity):
        chunk = Chunk(spans, listed, first, hidden, cells, labels)
        gpu_hidden.fill(chunk, enc, pred, lattices, dropout, seed)
        yield chunk


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor,
        lattices: Lattices, blank: int, dropout: float, seed: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.rest = lattices, blank, dropout, weight.dtype
        weight = products.empty_matrix(enc, *weight.shape).copy_(weight)
        norms, *scores = (bias.new_empty(lattices.size) for _ in range(3))
        capacity = _capacity(lattices, weight.stride(0) * enc.itemsize)
        for chunk in _chunks(lattices.everything, capacity, enc, pred, lattices, dropout, seed):
            products.arc_scores(chunk, weight, bias, blank, norms, *scores)
        alpha, beta, losses = gpu_lattice.forward_backward(scores[0], scores[1], lattices)
        # A copy of the seed, since its owner may advance it before the backward pass.
        ctx.save_for_backward(
            enc, pred, weight, bias, None if seed is None else seed.clone(), norms, *scores, alpha, beta
        )
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        enc, pred, weight, bias, seed, norms, blank_scores, label_scores, alpha, beta = ctx.saved_tensors
        lattices, blank, dropout, weight_dtype = ctx.rest
        by_blank, by_label, visited = gpu_lattice.arc_gradients(
            blank_scores, label_scores, alpha, beta, grad_loss.contiguous(), lattices
        )
        d_enc, d_pred = (torch.zeros_like(x, dtype=torch.float32) for x in (enc, pred))
        d_weight, d_bias = products.zero_shares(weight)
        capacity = _capacity(lattices, sum(weight.shape) * enc.itemsize)
        d_logits = products.empty_matrix(enc, capacity, len(weight))
        for chunk in _chunks(visited, capacity, enc, pred, lattices, dropout, seed):
            products.logit_gradient(chunk, weight, bias, blank, norms, by_blank, by_label, d_logits)
            products.add_weight_gradient(chunk, d_logits, d_weight, d_bias)
            products.hidden_gradient(chunk, d_logits, weight)
            gpu_hidden.scatter(chunk, dropout, d_enc, d_pred)
        gradients = d_enc.to(enc.dtype), d_pred.to(pred.dtype), d_weight.sum(0).to(weight_dtype), d_bias.sum(0)
        return *gradients, None, None, None, None
