"""The joint and its loss in stock torch, over blocks of cells.

Only one block's logits exist at a time. The forward pass keeps a few scores for each cell, and the backward pass
computes the logits again. The TDT loss uses this body too, with its own sum over the paths.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops._checks import check_lengths, check_targets, nan_unless_valid
from asr.ops.joint_rnnt import stock_lattice
from asr.ops.joint_rnnt.dropout import cell_keys, kept_units
from asr.ops.joint_rnnt.topology import BLANK, FIRST_DURATION, LABEL, Topology
from asr.ops.transfer import to_device

BLOCK_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}  # of a block's logits or hidden layer
_NEGLIGIBLE = 1e-20  # an arc's posterior; less would make subnormal gradients, which slow a CPU's products tenfold

SumPaths = Callable[[Tensor, Tensor, Tensor, Topology], stock_lattice.Paths]


class _Block(NamedTuple):
    """A box of the (B, T, U + 1) cells. As an index, it selects them."""

    utterances: slice
    frames: slice
    columns: slice


@dataclass(frozen=True)
class _Lattices:
    blocks: list[_Block]
    next_label: Tensor  # (B, U + 1): the label that leaves each column, or blank
    frames: Tensor
    labels: Tensor
    topology: Topology
    sum_paths: SumPaths
    dropout: float
    seed: Tensor | None


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    topology: Topology, dropout: float, seed: Tensor | None, sum_paths: SumPaths = stock_lattice.sum_paths,
) -> Tensor:  # fmt: skip
    batch, max_frames, width = enc.shape
    max_labels = targets.shape[1]
    device = enc.device
    checked_frames = check_lengths("frames", frames, batch, 1, max_frames)
    checked_labels = check_lengths("labels", labels, batch, 0, max_labels)
    checked_targets = check_targets(targets, checked_labels.values, topology.tokens(len(weight)), topology.blank)

    # Reading lengths that are on a GPU would wait for it, so the blocks then cover the padding too.
    heights = frames.tolist() if frames.is_cpu else [max_frames] * batch
    widths = (labels + 1).tolist() if labels.is_cpu else [max_labels + 1] * batch
    most_cells = BLOCK_ELEMENTS.get(device.type, BLOCK_ELEMENTS["cuda"]) // max(width, len(weight))
    lattices = _Lattices(
        blocks=list(_blocks(heights, widths, most_cells)),
        next_label=F.pad(to_device(checked_targets.values, device), (0, 1), value=topology.blank),
        frames=to_device(checked_frames.values, device),
        labels=to_device(checked_labels.values, device),
        topology=topology,
        sum_paths=sum_paths,
        dropout=dropout,
        seed=None if seed is None else seed.clone(),  # its owner may advance it before the backward pass
    )

    # A CPU has no fast 16-bit products to count on.
    dtype = torch.promote_types(enc.dtype, torch.float32) if enc.is_cpu else enc.dtype
    enc = _zero_padding(enc.to(dtype), lattices.frames)
    pred = _zero_padding(pred.to(dtype), lattices.labels + 1)
    with torch.autocast(device.type, enabled=False):
        losses = _Loss.apply(enc, pred, weight, bias, lattices)
    return nan_unless_valid(losses, checked_frames, checked_labels, checked_targets)


def _zero_padding(x: Tensor, lengths: Tensor) -> Tensor:
    padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
    return x.masked_fill(padding[..., None], 0)


def _blocks(heights: list[int], widths: list[int], most_cells: int) -> Iterator[_Block]:
    """Cover each utterance's cells with blocks: several short utterances share one, and a long one takes several."""
    first = 0
    while first < len(heights):
        stop = first + 1
        height = heights[first]
        width = widths[first]
        while stop < len(heights):
            if (stop + 1 - first) * max(height, heights[stop]) * max(width, widths[stop]) > most_cells:
                break
            height = max(height, heights[stop])
            width = max(width, widths[stop])
            stop += 1
        step = max(1, most_cells // width)
        for top in range(0, height, step):
            yield _Block(slice(first, stop), slice(top, min(top + step, height)), slice(0, width))
        first = stop


def _hidden_layer(enc: Tensor, pred: Tensor, block: _Block, lattices: _Lattices) -> Tensor:
    hidden = (enc[block.utterances, block.frames, None] + pred[block.utterances, None, block.columns]).relu_()
    if lattices.seed is None:
        return hidden
    utterance, frame, column = (torch.arange(axis.start, axis.stop, device=enc.device) for axis in block)
    keys = cell_keys(lattices.seed, utterance[:, None, None], frame[:, None], column)
    return hidden.mul_(kept_units(keys, enc.shape[2], lattices.dropout)).div_(1 - lattices.dropout)


def _label_index(block: _Block, lattices: _Lattices) -> Tensor:
    """Return the index of each cell's label in the last dimension of the block's logits."""
    frames = block.frames.stop - block.frames.start
    return lattices.next_label[block.utterances, None, block.columns, None].expand(-1, frames, -1, -1)


def _logit_gradient(logits: Tensor, taken: Tensor, block: _Block, lattices: _Lattices) -> Tensor:
    """Return the gradient of a block's logits. `taken` holds its scores' posteriors, times the loss's gradient."""
    topology = lattices.topology
    tokens = topology.tokens(logits.shape[3])
    visits = (taken[BLANK] + taken[LABEL])[..., None]
    d_tokens = logits[..., :tokens].softmax(3, dtype=taken.dtype).mul_(visits)
    d_tokens[..., topology.blank] -= taken[BLANK]
    d_tokens.scatter_add_(3, _label_index(block, lattices), -taken[LABEL][..., None])
    if not topology.durations:
        return d_tokens
    d_durations = logits[..., tokens:].softmax(3, dtype=taken.dtype) * visits - taken[FIRST_DURATION:].movedim(0, 3)
    return torch.cat([d_tokens, d_durations], 3)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, lattices: _Lattices) -> Tensor:
        wide = torch.promote_types(enc.dtype, torch.float32)
        weight = weight.to(enc.dtype)
        bias = bias.to(enc.dtype)
        topology = lattices.topology
        tokens = topology.tokens(len(weight))
        scores = enc.new_zeros(topology.scores_per_cell, *enc.shape[:2], pred.shape[1], dtype=wide)
        for block in lattices.blocks:
            logits = F.linear(_hidden_layer(enc, pred, block, lattices), weight, bias)
            log_probs = logits[..., :tokens].log_softmax(3, dtype=wide)
            scores[BLANK][block] = log_probs[..., topology.blank]
            scores[LABEL][block] = log_probs.gather(3, _label_index(block, lattices))[..., 0]
            if topology.durations:
                scores[FIRST_DURATION:, *block] = logits[..., tokens:].log_softmax(3, dtype=wide).movedim(3, 0)
        paths = lattices.sum_paths(scores, lattices.frames, lattices.labels, topology)
        ctx.save_for_backward(enc, pred, weight, bias, paths.posteriors.to(wide))
        ctx.lattices = lattices
        return -paths.log_likelihood.to(wide)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        enc, pred, weight, bias, posteriors = ctx.saved_tensors
        lattices: _Lattices = ctx.lattices
        wide = posteriors.dtype
        taken = posteriors.masked_fill(posteriors < _NEGLIGIBLE, 0) * grad_loss[:, None, None]
        d_enc, d_pred, d_weight, d_bias = (torch.zeros_like(x, dtype=wide) for x in (enc, pred, weight, bias))
        with torch.autocast(enc.device.type, enabled=False):
            for block in lattices.blocks:
                hidden = _hidden_layer(enc, pred, block, lattices)
                logits = F.linear(hidden, weight, bias)
                d_logits = _logit_gradient(logits, taken[:, *block], block, lattices).to(enc.dtype)
                d_bias += d_logits.sum((0, 1, 2), dtype=wide)
                d_weight += d_logits.flatten(0, 2).T @ hidden.flatten(0, 2)
                d_hidden = torch.ops.aten.threshold_backward(d_logits @ weight, hidden, 0)  # 0 where `hidden` is
                d_enc[block.utterances, block.frames] += d_hidden.sum(2, dtype=wide)
                d_pred[block.utterances, block.columns] += d_hidden.sum(1, dtype=wide)
        kept = 1 - lattices.dropout
        return d_enc / kept, d_pred / kept, d_weight, d_bias, None
