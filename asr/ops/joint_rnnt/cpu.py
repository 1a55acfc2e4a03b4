"""The RNN-T and TDT losses on a CPU, computed over chunks of the lattices' cells.

Only a chunk's logits exist at a time. The forward pass leaves out the cells that lie on no path. The backward pass
computes the logits again, but only for the cells that paths visit more than negligibly.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from asr.devices import has_bf16_instructions
from asr.ops.joint_rnnt.cpu_hidden import Chunk, HiddenLayer, scatter
from asr.ops.joint_rnnt.cpu_lattice import Lattices, possible_cells, sum_paths
from asr.ops.joint_rnnt.cpu_products import linear
from asr.ops.joint_rnnt.cpu_softmax import logit_gradient, store_scores
from asr.ops.joint_rnnt.topology import BLANK, LABEL, Topology

CHUNK_ELEMENTS = 2**19  # keeps a chunk in the processor's cache
# The backward pass leaves out a cell whose visits are below this share of a rounding step of the products' dtype.
NEGLIGIBLE_STEPS = 1 / 128


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the products for inputs of `dtype`. It has 16 bits only where the processor gains by that."""
    if dtype == torch.bfloat16 and has_bf16_instructions(torch.device("cpu")):
        return dtype
    return torch.promote_types(dtype, torch.float32)


def loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    topology: Topology, dropout: float, seed: Tensor | None,
) -> Tensor:  # fmt: skip
    """Return each utterance's loss, for arguments that `check_and_compute` has checked."""
    lattices = Lattices.of(targets, frames, labels, enc.shape[1], topology)
    if seed is not None:
        seed = seed.clone()  # its owner may advance it before the backward pass
    with torch.autocast("cpu", enabled=False):
        return _Loss.apply(enc, pred, weight, bias, lattices, dropout, seed)


def _chunks(wanted: Tensor, layer: HiddenLayer, weight: Tensor) -> Iterator[Chunk]:
    """Yield the hidden layer for the cells (B, T, U + 1) that are `wanted`."""
    # Every chunk reads the whole weight, so one that is smaller than the weight would gain nothing from the cache.
    size = max(CHUNK_ELEMENTS // max(weight.shape), min(weight.shape), 1)
    cells = wanted.flatten().nonzero()[:, 0]
    for first in range(0, len(cells), size):
        yield layer.chunk(cells[first : first + size])


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor,
        lattices: Lattices, dropout: float, seed: Tensor | None,
    ) -> Tensor:  # fmt: skip
        wide = torch.promote_types(enc.dtype, torch.float32)
        weight = weight.to(enc.dtype).contiguous()
        bias = bias.to(enc.dtype).contiguous()
        possible = possible_cells(lattices)
        scores = torch.full((*possible.shape, lattices.topology.scores_per_cell), -torch.inf, dtype=wide)
        for chunk in _chunks(possible, HiddenLayer(enc, pred, dropout, seed), weight):
            store_scores(linear(chunk.hidden, weight, bias), chunk, lattices, scores)
        log_likelihood, posteriors = sum_paths(scores, lattices)
        ctx.save_for_backward(enc, pred, weight, bias, posteriors)
        ctx.settings = lattices, dropout, seed
        return -log_likelihood

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        enc, pred, weight, bias, posteriors = ctx.saved_tensors
        lattices, dropout, seed = ctx.settings
        visits = posteriors[..., BLANK] + posteriors[..., LABEL]
        visited = ~(visits < NEGLIGIBLE_STEPS * torch.finfo(enc.dtype).eps)  # a NaN counts as visited
        taken = posteriors * grad_loss[:, None, None, None]
        d_enc, d_pred, d_weight, d_bias = (torch.zeros_like(x, dtype=taken.dtype) for x in (enc, pred, weight, bias))
        with torch.autocast("cpu", enabled=False):
            for chunk in _chunks(visited, HiddenLayer(enc, pred, dropout, seed), weight):
                d_logits = logit_gradient(linear(chunk.hidden, weight, bias), chunk, lattices, taken, d_bias)
                d_weight += linear(d_logits.T, chunk.hidden.T)
                scatter(linear(d_logits, weight.T), chunk, dropout, d_enc, d_pred)
        return d_enc, d_pred, d_weight, d_bias, None, None, None
