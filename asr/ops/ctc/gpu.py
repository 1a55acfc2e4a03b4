"""CTC's forward-backward in Triton. State 2u is a blank, state 2u + 1 is label u."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import LOG_ZERO, block_size, log_add, warps


@triton.jit(do_not_specialize=["max_frames", "max_states"])
def _arrivals(
    emissions: tl.tensor, symbols: tl.tensor, frames: tl.tensor, labels: tl.tensor, out: tl.tensor,
    max_frames: int, max_states: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The score of all paths into each (frame, state), before its emission.

    The backward pass is the forward pass of the reversed utterance, so one kernel serves both.
    """
    b, backward = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length, states = tl.load(frames + b).to(tl.int32), 2 * tl.load(labels + b).to(tl.int32) + 1
    rank = tl.arange(0, BLOCK)
    inside, direction = rank < states, 1 - 2 * backward
    state = backward * (states - 1) + direction * rank
    symbol = symbols + b * max_states + state
    can_skip = (rank >= 2) & (tl.load(symbol, inside, 0) != tl.load(symbol - 2 * direction, inside & (rank >= 2), 0))
    arrived = tl.where(rank < 2, 0.0, LOG_ZERO)
    for step in range(length):
        place = (b * max_frames + backward * (length - 1) + direction * step) * max_states + state
        tl.store(out + backward.to(tl.int64) * tl.num_programs(0) * max_frames * max_states + place, arrived, inside)
        score = arrived + tl.load(emissions + place, inside, 0)
        advance = tl.where(rank >= 1, tl.gather(score, tl.maximum(rank - 1, 0), 0), LOG_ZERO)
        skip = tl.where(can_skip, tl.gather(score, tl.maximum(rank - 2, 0), 0), LOG_ZERO)
        arrived = log_add(log_add(score, advance), skip)


class _ForwardBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, emissions: Tensor, symbols: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
        batch, max_frames, max_states = emissions.shape
        arrivals = emissions.new_full((2, *emissions.shape), -torch.inf)
        block = block_size(max_states)
        _arrivals[batch, 2](
            emissions, symbols, frames, labels, arrivals, max_frames, max_states, BLOCK=block, num_warps=warps(block)
        )
        through = arrivals[0] + arrivals[1] + emissions
        total = through[:, 0].logsumexp(1)
        ctx.save_for_backward((through - total[:, None, None]).exp())
        return -total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return -ctx.saved_tensors[0] * grad_loss[:, None, None], None, None, None


def loss(log_probs: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
    symbols = targets.new_zeros(len(targets), 2 * targets.shape[1] + 1)
    symbols[:, 1::2] = targets
    emissions = log_probs.gather(2, symbols[:, None].expand(-1, log_probs.shape[1], -1))
    return _ForwardBackward.apply(emissions.float().contiguous(), symbols, frames, labels)
