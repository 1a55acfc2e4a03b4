"""The joint and its loss in Triton, forward and backward over chunks of cells. Results repeat bit for bit.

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
from asr.ops.joint_rnnt.gpu_tiles import TILE_CANDIDATES, default_tiles, tiles_for, usable_tiles, using_tiles

__all__ = ["TILE_CANDIDATES", "default_tiles", "loss", "usable_tiles", "using_tiles", "working_dtype"]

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


def _padded_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy the weight into the layout and the dtype that the products take."""
    classes, units = weight.shape
    width = products.padded_width(units)
    allocate = weight.new_empty if width == units else weight.new_zeros
    padded = allocate(classes, width, dtype=dtype)
    padded[:, :units] = weight
    return padded


def _capacity(lattices: Lattices, bytes_per_cell: int) -> int:
    """Return the number of cells in a chunk."""
    multiple = gpu_hidden.ROW_MULTIPLE
    return multiple * min(triton.cdiv(lattices.size, multiple), max(1, CHUNK_BYTES // (multiple * bytes_per_cell)))


def _chunks(
    spans: Spans, capacity: int, enc: Tensor, pred: Tensor, lattices: Lattices, dropout: float, seed: Tensor | None
) -> Iterator[Chunk]:
    """Yield enough chunks for all cells of the lattices, one after another in the same buffer.

    The host does not know where `spans` ends. The kernels of a chunk past that end return at once.
    """
    hidden = enc.new_empty(capacity, products.padded_width(enc.shape[2]))
    cells = enc.new_empty(capacity, dtype=torch.int64)
    labels = enc.new_empty(capacity, dtype=torch.int32)
    listed = spans.ends[-1, -1]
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
        tiles = tiles_for(enc)
        ctx.settings = lattices, blank, dropout, weight.dtype, tiles
        weight = _padded_weight(weight, enc.dtype)
        norms, blank_scores, label_scores = (bias.new_empty(lattices.size) for _ in range(3))
        capacity = _capacity(lattices, weight.shape[1] * enc.itemsize)
        for chunk in _chunks(lattices.everything, capacity, enc, pred, lattices, dropout, seed):
            products.arc_scores(tiles.arc_scores, chunk, weight, bias, blank, norms, blank_scores, label_scores)
        alpha, beta, losses = gpu_lattice.forward_backward(blank_scores, label_scores, lattices)
        if seed is not None:
            seed = seed.clone()  # its owner may advance it before the backward pass
        ctx.save_for_backward(enc, pred, weight, bias, seed, norms, blank_scores, label_scores, alpha, beta)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        enc, pred, weight, bias, seed, norms, blank_scores, label_scores, alpha, beta = ctx.saved_tensors
        lattices, blank, dropout, weight_dtype, tiles = ctx.settings
        by_blank, by_label, visited = gpu_lattice.arc_gradients(
            blank_scores, label_scores, alpha, beta, grad_loss.contiguous(), lattices
        )
        d_enc = torch.zeros_like(enc, dtype=torch.float32)
        d_pred = torch.zeros_like(pred, dtype=torch.float32)
        d_weight, d_bias = products.zero_parts(tiles.weight_gradient, weight)
        capacity = _capacity(lattices, sum(weight.shape) * enc.itemsize)
        d_logits = enc.new_empty(capacity, products.padded_width(len(weight)))
        for chunk in _chunks(visited, capacity, enc, pred, lattices, dropout, seed):
            products.logit_gradient(
                tiles.logit_gradient, chunk, weight, bias, blank, norms, by_blank, by_label, d_logits
            )
            products.add_weight_gradient(tiles.weight_gradient, chunk, d_logits, d_weight, d_bias)
            products.hidden_gradient(tiles.hidden_gradient, chunk, d_logits, weight)
            gpu_hidden.scatter(chunk, dropout, d_enc, d_pred)
        d_weight = d_weight[..., : enc.shape[2]].sum(0).to(weight_dtype)
        return d_enc.to(enc.dtype), d_pred.to(pred.dtype), d_weight, d_bias.sum(0), None, None, None, None
