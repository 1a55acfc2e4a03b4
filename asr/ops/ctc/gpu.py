"""CTC's forward-backward in Triton. State 2u is a blank, and state 2u + 1 is label u. Results repeat bit for bit."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from asr.ops._triton import LOG_ZERO, PROBABILITY_UNIT, add_probabilities, block_size, log_add, warps


@triton.jit(do_not_specialize=["max_frames", "max_states"])
def _arrivals(
    emissions: tl.tensor, symbols: tl.tensor, frames: tl.tensor, labels: tl.tensor, out: tl.tensor,
    max_frames: int, max_states: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store the score of all paths into each frame and state, before its emission.

    Each program takes one utterance in one direction. The backward pass is the forward pass of the reversed utterance.
    """
    b = tl.program_id(0).to(tl.int64)
    backward = tl.program_id(1)
    length = tl.load(frames + b).to(tl.int32)
    states = 2 * tl.load(labels + b).to(tl.int32) + 1
    rank = tl.arange(0, BLOCK)
    inside = rank < states
    direction = 1 - 2 * backward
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


@triton.jit(do_not_specialize=["max_frames", "max_states", "classes"])
def _class_posteriors(
    through: tl.tensor, symbols: tl.tensor, frames: tl.tensor, counts: tl.tensor,
    max_frames: int, max_states: int, classes: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes one frame of one utterance, and adds each state's posterior to the count of its class."""
    frame = tl.program_id(0).to(tl.int64)
    b = frame // max_frames
    if frame % max_frames < tl.load(frames + b):
        state = tl.arange(0, BLOCK)
        inside = state < max_states
        score = tl.load(through + frame * max_states + state, inside, float("-inf"))
        # Each frame is normalised by itself, so that rounding errors of long utterances cannot overflow the counts.
        weight = tl.exp(score - tl.max(score, 0))
        symbol = tl.load(symbols + b * max_states + state, inside, 0)
        add_probabilities(counts + frame * classes + symbol, weight / tl.sum(weight, 0), inside)


class _ForwardBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, symbols: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
        batch, max_frames, ctx.classes = log_probs.shape
        max_states = symbols.shape[1]
        emissions = log_probs.gather(2, symbols[:, None].expand(-1, max_frames, -1)).float().contiguous()
        arrivals = emissions.new_full((2, *emissions.shape), -torch.inf)
        block = block_size(max_states)
        _arrivals[batch, 2](
            emissions, symbols, frames, labels, arrivals, max_frames, max_states, BLOCK=block, num_warps=warps(block)
        )
        through = arrivals[0] + arrivals[1] + emissions
        total = through[:, 0].logsumexp(1)
        ctx.save_for_backward(through, symbols, frames, total)
        return -total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        through, symbols, frames, total = ctx.saved_tensors
        batch, max_frames, max_states = through.shape
        counts = through.new_zeros(batch, max_frames, ctx.classes, dtype=torch.int32)
        block = block_size(max_states)
        _class_posteriors[batch * max_frames,](
            through, symbols, frames, counts, max_frames, max_states, ctx.classes, BLOCK=block, num_warps=warps(block)
        )
        # The counts cannot hold a NaN.
        scale = torch.where(total < torch.inf, grad_loss * -PROBABILITY_UNIT.value, torch.nan)
        return counts * scale[:, None, None], None, None, None


def loss(log_probs: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
    """Return the (B) negative log-likelihoods. Every transcript must fit into its frames."""
    symbols = targets.new_zeros(len(targets), 2 * targets.shape[1] + 1)
    symbols[:, 1::2] = targets
    return _ForwardBackward.apply(log_probs, symbols, frames, labels)
