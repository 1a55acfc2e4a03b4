"""Forward and backward over chunks of cells, the same on every device.

Only a chunk's logits exist at a time; the backward pass computes them again. The matrix products go
to the BLAS library, and everything between them to the device's kernels.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from asr.ops.joint_rnnt.lattice import Lattice


def _chunks(lattice: Lattice, row_width: int, elements: int) -> Iterator[slice]:
    rows = max(1, elements // row_width)
    return (slice(start, min(start + rows, lattice.size)) for start in range(0, lattice.size, rows))


def _arc_posteriors(lattice: Lattice, scores: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """(2, cells): the probability that a path leaves each cell by its blank, and by its label."""
    index = torch.arange(lattice.size, device=scores.device)
    last, below = lattice.size - 1, index + lattice.widths[lattice.utterance]
    beside = (index + 1).clamp(max=last)

    def next_frame(cell: Tensor, finishes: Tensor) -> Tensor:
        return torch.where(lattice.last_frame, torch.where(finishes, 0, -torch.inf), beta[cell.clamp(max=last)])

    after_label = next_frame(below + 1, lattice.last_label[beside]) if lattice.monotonic else beta[beside]
    after = torch.stack(
        [next_frame(below, lattice.last_label), after_label.masked_fill(lattice.last_label, -torch.inf)]
    )
    total = beta[lattice.starts][lattice.utterance]
    counts = lattice.live & lattice.has_path[lattice.utterance]
    return torch.where(counts, (alpha - total + scores + after).exp(), 0).to(scores.dtype)


class ChunkedLoss(torch.autograd.Function):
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
        kernels: ModuleType,
    ) -> Tensor:
        wide = torch.promote_types(enc.dtype, torch.float32)
        scores = enc.new_empty(2, lattice.size, dtype=wide)
        ctx.dtypes = weight.dtype, bias.dtype
        weight, bias = weight.to(enc.dtype), bias.to(enc.dtype)
        with torch.autocast(enc.device.type, enabled=False):
            for cells in _chunks(lattice, max(weight.shape), kernels.CHUNK_ELEMENTS):
                logits = torch.addmm(bias, kernels.hidden(enc, pred, lattice, cells, dropout), weight.T)
                kernels.arc_scores(logits, lattice.label[cells], blank, scores[0, cells], scores[1, cells])
        alpha, beta = kernels.forward_backward(scores, lattice)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(enc, pred, weight, bias, _arc_posteriors(lattice, scores, alpha, beta))
            ctx.rest = lattice, blank, dropout, kernels
        return torch.where(lattice.has_path, -beta[lattice.starts], torch.inf).to(wide)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        enc, pred, weight, bias, posteriors = ctx.saved_tensors
        lattice, blank, dropout, kernels = ctx.rest
        arcs = torch.where(lattice.live, posteriors * grad_loss[lattice.utterance], 0)
        d_enc, d_pred, d_weight, d_bias = (torch.zeros_like(x, dtype=arcs.dtype) for x in (enc, pred, weight, bias))
        with torch.autocast(enc.device.type, enabled=False):
            for cells in _chunks(lattice, max(weight.shape), kernels.CHUNK_ELEMENTS):
                hidden = kernels.hidden(enc, pred, lattice, cells, dropout)
                logits = torch.addmm(bias, hidden, weight.T)
                d_logits = kernels.logit_gradient(logits, lattice.label[cells], blank, arcs[0, cells], arcs[1, cells])
                d_weight += d_logits.T @ hidden
                d_bias += d_logits.sum(0, dtype=arcs.dtype)
                kernels.scatter(d_logits @ weight, hidden, lattice, cells, 1 / (1 - dropout), d_enc, d_pred)
        gradients = d_enc.to(enc.dtype), d_pred.to(pred.dtype), d_weight.to(ctx.dtypes[0]), d_bias.to(ctx.dtypes[1])
        return *gradients, None, None, None, None
