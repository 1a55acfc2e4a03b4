"""The transducer loss written out cell by cell, with autograd's gradients, for checking the kernels."""

import itertools
from collections import defaultdict

import torch
from torch import Tensor

from asr.ops.joint_rnnt.dropout import UNIT_STRIDE, cell_keys, drop_threshold, mix


def dropout_mask(shape: torch.Size, dropout: float, seed: int) -> Tensor:
    """Return the factor by which dropout multiplies each unit of a hidden layer of the shape (B, T, U + 1, H)."""
    b, t, u, h = torch.meshgrid(*(torch.arange(size) for size in shape), indexing="ij")
    draw = mix(cell_keys(torch.tensor(seed), b, t, u) + h * UNIT_STRIDE) >> 8
    return (draw >= drop_threshold(dropout)).double() / (1 - dropout)


def joint_logits(enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, dropout: float, seed: int) -> Tensor:
    """Return all logits (B, T, U + 1, V) of the joint network, in float64."""
    hidden = (enc.double()[:, :, None] + pred.double()[:, None]).relu()
    hidden = hidden * dropout_mask(hidden.shape, dropout, seed)
    return hidden @ weight.double().T + bias.double()


def joint_rnnt_loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int = 0, dropout: float = 0.0, seed: int = 0, monotonic: bool = False,
) -> Tensor:  # fmt: skip
    """Return what `asr.ops.joint_rnnt_loss` does, slowly and in float64."""
    losses = []
    for b, scores in enumerate(joint_logits(enc, pred, weight, bias, dropout, seed).log_softmax(3)):
        length = int(frames[b])
        count = int(labels[b])
        arriving = defaultdict(list, {(0, 0): [scores.new_zeros(())]})
        for t, u in itertools.product(range(length), range(count + 1)):
            if arriving[t, u]:
                alpha = torch.stack(arriving[t, u]).logsumexp(0)
                arriving[t + 1, u].append(alpha + scores[t, u, blank])
                if u < count:
                    frame_after_label = t + 1 if monotonic else t
                    arriving[frame_after_label, u + 1].append(alpha + scores[t, u, int(targets[b, u])])
        paths = arriving[length, count] or [scores.new_tensor(-torch.inf)]
        losses.append(-torch.stack(paths).logsumexp(0))
    return torch.stack(losses)
