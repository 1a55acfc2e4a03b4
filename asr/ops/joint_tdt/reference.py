"""The TDT loss written out cell by cell, with autograd's gradients, for checking the kernels."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from asr.ops.joint_rnnt.reference import joint_logits


def joint_tdt_loss(
    enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    durations: Sequence[int] = (0, 1, 2, 3, 4), blank: int = 0, sigma: float = 0.0, dropout: float = 0.0, seed: int = 0,
) -> Tensor:  # fmt: skip
    """Return what `asr.ops.joint_tdt_loss` does, slowly and in float64."""
    losses = []
    for b, logits in enumerate(joint_logits(enc, pred, weight, bias, dropout, seed)):
        token_scores = logits[..., : -len(durations)].log_softmax(2) - sigma
        duration_scores = logits[..., -len(durations) :].log_softmax(2)
        length = int(frames[b])
        count = int(labels[b])
        arriving = defaultdict(list, {(0, 0): [logits.new_zeros(())]})
        for t, u in itertools.product(range(length), range(count + 1)):
            if not arriving[t, u]:
                continue
            alpha = torch.stack(arriving[t, u]).logsumexp(0)
            for duration, score in zip(durations, duration_scores[t, u], strict=True):
                if duration > 0:
                    arriving[t + duration, u].append(alpha + score + token_scores[t, u, blank])
                if u < count and t + duration < length:
                    arriving[t + duration, u + 1].append(alpha + score + token_scores[t, u, int(targets[b, u])])
        if arriving[length, count]:
            losses.append(-torch.stack(arriving[length, count]).logsumexp(0))
        else:
            losses.append(torch.inf + 0 * logits[0, 0, 0])  # the product gives it a gradient, which is 0
    return torch.stack(losses)
