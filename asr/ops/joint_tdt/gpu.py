"""The TDT loss in Triton: the RNN-T's passes over the tokens, with the durations beside them and a lattice of its own.

Results repeat bit for bit.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from asr.ops.joint_rnnt.gpu import Joint, backward_pass, forward_pass, working_dtype
from asr.ops.joint_rnnt.gpu_lattice import Lattices, pack
from asr.ops.joint_rnnt.gpu_tiles import tiles_for
from asr.ops.joint_rnnt.topology import Topology
from asr.ops.joint_tdt import gpu_durations, gpu_lattice
from asr.ops.transfer import to_device

__all__ = ["loss", "working_dtype"]


def loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    topology: Topology, dropout: float, seed: Tensor | None,
) -> Tensor:  # fmt: skip
    """Return each utterance's loss, for arguments that `check_and_compute` has checked."""
    lattices = pack(enc, targets, frames, labels, len(weight), topology)
    return _Loss.apply(enc, pred, weight, bias, lattices, dropout, seed)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor,
        lattices: Lattices, dropout: float, seed: Tensor | None,
    ) -> Tensor:  # fmt: skip
        topology = lattices.topology
        tokens = topology.tokens(len(weight))
        tiles = tiles_for(enc)
        joint = Joint.of(enc, pred, weight, bias, seed)
        logits = joint.bias.new_empty(lattices.size, len(topology.durations))
        store = partial(
            gpu_durations.store_logits, tiles.arc_scores, joint.weight[tokens:], joint.bias[tokens:], logits
        )
        norms, blank_scores, label_scores = forward_pass(joint, lattices, dropout, tiles, store)
        steps = to_device(torch.tensor(topology.durations), enc.device)
        arcs = gpu_lattice.Arcs(blank_scores, label_scores, logits.log_softmax(1), steps)
        alpha, beta, losses = gpu_lattice.forward_backward(arcs, topology.sigma, lattices)
        ctx.save_for_backward(norms, alpha, beta, *arcs, *joint)
        ctx.settings = lattices, dropout, tiles
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        norms, alpha, beta, blank_scores, label_scores, duration_scores, steps, *saved_joint = ctx.saved_tensors
        lattices, dropout, tiles = ctx.settings
        joint = Joint(*saved_joint)
        arcs = gpu_lattice.Arcs(blank_scores, label_scores, duration_scores, steps)
        by_blank, by_label, d_durations, visited = gpu_lattice.arc_gradients(
            arcs, lattices.topology.sigma, alpha, beta, grad_loss.contiguous(), lattices
        )
        store = partial(gpu_durations.store_gradient, d_durations, lattices.topology.tokens(len(joint.weight)))
        gradients = backward_pass(joint, lattices, dropout, tiles, visited, norms, by_blank, by_label, store)
        return *gradients, None, None, None
