"""Forward and backward over chunks of cells.

Only a chunk's logits exist at a time; the backward pass computes them again. The matrix products go
to the BLAS library, and everything between them to numba kernels.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from asr.ops.joint_rnnt.cpu_kernels import arc_scores, forward_backward, hidden_layer, logit_gradient, scatter
from asr.ops.joint_rnnt.lattice import Lattice, pack

CHUNK_ELEMENTS = 2**19  # keeps a chunk's logits in the processor's cache


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """numba has no 16-bit floats."""
    return torch.promote_types(dtype, torch.float32)


def loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int, dropout: float, seed: Tensor | None, monotonic: bool,
) -> Tensor:  # fmt: skip
    lattice = pack(targets.long(), frames.long(), labels.long(), enc.shape[1], blank, seed, monotonic)
    return _Loss.apply(enc, pred, weight, bias, lattice, blank, dropout)


def _chunks(lattice: Lattice, row_width: int) -> Iterator[slice]:
    rows = max(1, CHUNK_ELEMENTS // row_width)
    return (slice(start, min(start + rows, lattice.size)) for start in range(0, lattice.size, rows))


def _arc_posteriors(lattice: Lattice, scores: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """(2, cells): the probability that a path leaves each cell by its blank, and by its label."""
    index = torch.arange(lattice.size)
    last, below = lattice.size - 1, index + lattice.widths[lattice.utterance]
    beside = (index + 1).clamp(max=last)

    def next_frame(cell: Tensor, finishes: Tensor) -> Tensor:
        return torch.where(lattice.last_frame, torch.where(finishes, 0, -torch.inf), beta[cell.clamp(max=last)])

    after_label = next_frame(below + 1, lattice.last_label[beside]) if lattice.monotonic else beta[beside]
    after = torch.stack(
        [next_frame(below, lattice.last_label), after_label.masked_fill(lattice.last_label, -torch.inf)]
    )
    total = beta[lattice.starts][lattice.utterance]
    return torch.where(lattice.has_path[lattice.utterance], (alpha - total + scores + after).exp(), 0).to(scores.dtype)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        enc: Tensor,
        pred: Tensor,
        weight: Tensor,
        bias: Tensor,
        lattice: Lattice,
        blank: int,
        dropout: float,
    ) -> Tensor:
        scores = enc.new_empty(2, lattice.size)
        ctx.dtypes = weight.dtype, bias.dtype
        weight, bias = weight.to(enc.dtype), bias.to(enc.dtype)
        with torch.autocast("cpu", enabled=False):
            for cells in _chunks(lattice, max(weight.shape)):
                logits = torch.addmm(bias, hidden_layer(enc, pred, lattice, cells, dropout), weight.T)
                arc_scores(logits, lattice.label[cells], blank, scores[0, cells], scores[1, cells])
        alpha, beta = forward_backward(scores, lattice)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(enc, pred, weight, bias, _arc_posteriors(lattice, scores, alpha, beta))
            ctx.rest = lattice, blank, dropout
        return torch.where(lattice.has_path, -beta[lattice.starts], torch.inf).to(enc.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        enc, pred, weight, bias, posteriors = ctx.saved_tensors
        lattice, blank, dropout = ctx.rest
        arcs = posteriors * grad_loss[lattice.utterance]
        d_enc, d_pred, d_weight, d_bias = (torch.zeros_like(x, dtype=arcs.dtype) for x in (enc, pred, weight, bias))
        with torch.autocast("cpu", enabled=False):
            for cells in _chunks(lattice, max(weight.shape)):
                hidden = hidden_layer(enc, pred, lattice, cells, dropout)
                logits = torch.addmm(bias, hidden, weight.T)
                d_logits = logit_gradient(logits, lattice.label[cells], blank, arcs[0, cells], arcs[1, cells])
                d_weight += d_logits.T @ hidden
                d_bias += d_logits.sum(0, dtype=arcs.dtype)
                scatter(d_logits @ weight, hidden, lattice, cells, 1 / (1 - dropout), d_enc, d_pred)
        gradients = d_enc.to(enc.dtype), d_pred.to(pred.dtype), d_weight.to(ctx.dtypes[0]), d_bias.to(ctx.dtypes[1])
        return *gradients, None, None, None
