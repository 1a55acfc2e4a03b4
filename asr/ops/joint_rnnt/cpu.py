"""The transducer loss on a CPU, computed over chunks of the lattices' cells.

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
    """Return the dtype that inputs of `dtype` are computed in. It is at least float32, since numba has no 16 bits."""
    return torch.promote_types(dtype, torch.float32)


def loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int, dropout: float, seed: Tensor | None, monotonic: bool,
) -> Tensor:  # fmt: skip
    """Return each utterance's loss, for arguments that `joint_rnnt_loss` has checked."""
    lattice = pack(targets.long(), frames.long(), labels.long(), enc.shape[1], blank, seed, monotonic)
    return _Loss.apply(enc, pred, weight, bias, lattice, blank, dropout)


def _chunks(lattice: Lattice, row_width: int) -> Iterator[slice]:
    """Split the cells into chunks that fit the cache, given that each cell needs `row_width` values."""
    rows = max(1, CHUNK_ELEMENTS // row_width)
    return (slice(start, min(start + rows, lattice.size)) for start in range(0, lattice.size, rows))


def _arc_posteriors(lattice: Lattice, scores: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """Return the probability (2, cells) that a path leaves each cell by its blank, and by its label."""
    index = torch.arange(lattice.size)
    last = lattice.size - 1
    next_frame = index + lattice.widths[lattice.utterance]
    next_label = (index + 1).clamp(max=last)

    def beta_in_next_frame(cell: Tensor, finishes: Tensor) -> Tensor:
        """Return beta at `cell`. After the last frame, only a path that `finishes` its transcript counts."""
        return torch.where(lattice.last_frame, torch.where(finishes, 0, -torch.inf), beta[cell.clamp(max=last)])

    after_blank = beta_in_next_frame(next_frame, lattice.last_label)
    if lattice.monotonic:
        after_label = beta_in_next_frame(next_frame + 1, lattice.last_label[next_label])
    else:
        after_label = beta[next_label]
    after = torch.stack([after_blank, after_label.masked_fill(lattice.last_label, -torch.inf)])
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
        ctx.weight_dtype = weight.dtype
        ctx.bias_dtype = bias.dtype
        weight = weight.to(enc.dtype)
        bias = bias.to(enc.dtype)
        with torch.autocast("cpu", enabled=False):
            for cells in _chunks(lattice, max(weight.shape)):
                logits = torch.addmm(bias, hidden_layer(enc, pred, lattice, cells, dropout), weight.T)
                arc_scores(logits, lattice.label[cells], blank, scores[0, cells], scores[1, cells])
        alpha, beta = forward_backward(scores, lattice)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(enc, pred, weight, bias, _arc_posteriors(lattice, scores, alpha, beta))
            ctx.lattice = lattice
            ctx.blank = blank
            ctx.dropout = dropout
        return torch.where(lattice.has_path, -beta[lattice.starts], torch.inf).to(enc.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        enc, pred, weight, bias, posteriors = ctx.saved_tensors
        lattice = ctx.lattice
        blank = ctx.blank
        dropout = ctx.dropout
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
        gradients = d_enc.to(enc.dtype), d_pred.to(pred.dtype), d_weight.to(ctx.weight_dtype), d_bias.to(ctx.bias_dtype)
        return *gradients, None, None, None
