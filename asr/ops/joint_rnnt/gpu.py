"""The joint and its loss in Triton, forward and backward over chunks of cells. Results repeat bit for bit.

The forward pass keeps five numbers a cell. The backward pass computes the logits again, but only between the first
and the last cell of each frame that paths visit more than negligibly. The TDT loss uses both passes too.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from asr.ops.joint_rnnt import gpu_hidden, gpu_lattice
from asr.ops.joint_rnnt import gpu_products as products
from asr.ops.joint_rnnt.gpu_hidden import Chunk
from asr.ops.joint_rnnt.gpu_lattice import Lattices, Spans
from asr.ops.joint_rnnt.gpu_tiles import TILE_CANDIDATES, Tiles, default_tiles, tiles_for, usable_tiles, using_tiles
from asr.ops.joint_rnnt.topology import Topology

__all__ = ["TILE_CANDIDATES", "default_tiles", "loss", "usable_tiles", "using_tiles", "working_dtype"]

CHUNK_BYTES = 2**30


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.float64:
        raise ValueError("the transducer losses have no float64 kernel on a GPU: use float32, or the CPU")
    return dtype


def loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    topology: Topology, dropout: float, seed: Tensor | None,
) -> Tensor:  # fmt: skip
    lattices = gpu_lattice.pack(enc, targets, frames, labels, len(weight), topology)
    return _Loss.apply(enc, pred, weight, bias, lattices, dropout, seed)


class Joint(NamedTuple):
    """The joint network's inputs, in the layouts and the dtypes that the kernels take."""

    enc: Tensor
    pred: Tensor
    weight: Tensor
    bias: Tensor
    seed: Tensor | None

    @classmethod
    def of(cls, enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, seed: Tensor | None) -> "Joint":
        """Copy the weight, with zeros up to the products' width, and the seed, which its owner may advance."""
        rows, units = weight.shape
        width = products.padded_width(units)
        allocate = weight.new_empty if width == units else weight.new_zeros
        padded = allocate(rows, width, dtype=enc.dtype)
        padded[:, :units] = weight
        return cls(enc, pred, padded, bias.float().contiguous(), None if seed is None else seed.clone())


def _capacity(lattices: Lattices, bytes_per_cell: int) -> int:
    """Return the number of cells in a chunk."""
    multiple = gpu_hidden.ROW_MULTIPLE
    return multiple * min(triton.cdiv(lattices.size, multiple), max(1, CHUNK_BYTES // (multiple * bytes_per_cell)))


def _chunks(spans: Spans, capacity: int, joint: Joint, lattices: Lattices, dropout: float) -> Iterator[Chunk]:
    """Yield enough chunks for all cells of the lattices, one after another in the same buffer.

    The host does not know where `spans` ends. The kernels of a chunk past that end return at once.
    """
    enc = joint.enc
    hidden = enc.new_empty(capacity, products.padded_width(enc.shape[2]))
    cells = enc.new_empty(capacity, dtype=torch.int64)
    labels = enc.new_empty(capacity, dtype=torch.int32)
    listed = spans.ends[-1, -1]
    for first in range(0, lattices.size, capacity):
        chunk = Chunk(spans, listed, first, hidden, cells, labels)
        gpu_hidden.fill(chunk, enc, joint.pred, lattices, dropout, joint.seed)
        yield chunk


def forward_pass(
    joint: Joint, lattices: Lattices, dropout: float, tiles: Tiles,
    store_durations: Callable[[Chunk], None] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return each cell's log-sum-exp over the tokens, and the log-probabilities of its blank and its label."""
    topology = lattices.topology
    token_weight = joint.weight[: topology.tokens(len(joint.weight))]
    norms, blank_scores, label_scores = (joint.bias.new_empty(lattices.size) for _ in range(3))
    capacity = _capacity(lattices, joint.weight.shape[1] * joint.enc.itemsize)
    for chunk in _chunks(lattices.everything, capacity, joint, lattices, dropout):
        products.arc_scores(
            tiles.arc_scores, chunk, token_weight, joint.bias, topology.blank, norms, blank_scores, label_scores
        )
        if store_durations:
            store_durations(chunk)
    return norms, blank_scores, label_scores


def backward_pass(
    joint: Joint, lattices: Lattices, dropout: float, tiles: Tiles, visited: Spans,
    norms: Tensor, by_blank: Tensor, by_label: Tensor, store_durations: Callable[[Chunk, Tensor], None] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the gradients of enc, pred, weight and bias in float32, which come from the `visited` cells.

    `store_durations` must fill the columns after the tokens in the gradient of a chunk's logits.
    """
    enc, pred, weight, bias, _ = joint
    topology = lattices.topology
    token_weight = weight[: topology.tokens(len(weight))]
    d_enc = torch.zeros_like(enc, dtype=torch.float32)
    d_pred = torch.zeros_like(pred, dtype=torch.float32)
    d_weight, d_bias = products.zero_parts(tiles.weight_gradient, weight)
    capacity = _capacity(lattices, sum(weight.shape) * enc.itemsize)
    d_logits = enc.new_empty(capacity, products.padded_width(len(weight)))
    for chunk in _chunks(visited, capacity, joint, lattices, dropout):
        products.logit_gradient(
            tiles.logit_gradient, chunk, token_weight, bias, topology.blank, norms, by_blank, by_label, d_logits
        )
        if store_durations:
            store_durations(chunk, d_logits)
        products.add_weight_gradient(tiles.weight_gradient, chunk, d_logits, d_weight, d_bias)
        products.hidden_gradient(tiles.hidden_gradient, chunk, d_logits, weight)
        gpu_hidden.scatter(chunk, dropout, d_enc, d_pred)
    return d_enc, d_pred, d_weight[..., : enc.shape[2]].sum(0), d_bias.sum(0)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor,
        lattices: Lattices, dropout: float, seed: Tensor | None,
    ) -> Tensor:  # fmt: skip
        tiles = tiles_for(enc)
        joint = Joint.of(enc, pred, weight, bias, seed)
        norms, blank_scores, label_scores = forward_pass(joint, lattices, dropout, tiles)
        alpha, beta, losses = gpu_lattice.forward_backward(blank_scores, label_scores, lattices)
        ctx.save_for_backward(norms, blank_scores, label_scores, alpha, beta, *joint)
        ctx.settings = lattices, dropout, tiles
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        norms, blank_scores, label_scores, alpha, beta, *saved_joint = ctx.saved_tensors
        lattices, dropout, tiles = ctx.settings
        by_blank, by_label, visited = gpu_lattice.arc_gradients(
            blank_scores, label_scores, alpha, beta, grad_loss.contiguous(), lattices
        )
        gradients = backward_pass(Joint(*saved_joint), lattices, dropout, tiles, visited, norms, by_blank, by_label)
        return *gradients, None, None, None
