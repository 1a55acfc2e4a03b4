"""A Conformer block, with its feed-forward and convolution modules."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.models.conformer.attention import SelfAttention
from asr.models.conformer.dropout import Dropout
from asr.models.layers import MaskedBatchNorm
from asr.models.streaming import after_past

# Each module's last layer starts this much smaller than torch makes it. A new encoder then passes each frame on nearly
# as it is, instead of a random mixture of its neighbours, in which an alignment is harder to find.
_INITIAL_SHARE = 0.1


class BlockPast(NamedTuple):
    """The frames (B, frames, width) that a block of a stream keeps from one chunk to the next."""

    keys: Tensor
    values: Tensor
    convolution_inputs: Tensor


class FeedForward(nn.Module):
    """Two affine layers with a Swish between them.

    Args:
        width: The number of channels of the input and of the output.
        hidden: The number of channels between the two layers.
        dropout: The probability of dropout on those.
        bias: Whether the layers have biases.
    """

    def __init__(self, width: int, hidden: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.expand = nn.Linear(width, hidden, bias)
        self.dropout = Dropout(dropout)
        self.contract = nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.dropout(F.silu(self.expand(x))))


class Convolution(nn.Module):
    """A gated affine layer, a depthwise convolution over time, batch norm, a Swish and another affine layer.

    Args:
        width: The number of channels.
        kernel: The number of frames that the depthwise convolution reads. It is odd.
        bias: Whether the affine layers and the convolution have biases.
        causal: Whether an output's own frame is the last of those that it reads. If not, it is the middle one.
    """

    def __init__(self, width: int, kernel: int, bias: bool, causal: bool = False) -> None:
        super().__init__()
        self.past_frames = kernel - 1 if causal else 0
        padding = 0 if causal else kernel // 2
        self.gated = nn.Linear(width, 2 * width, bias)
        # Only in two dimensions can torch convolve with the channels last, which is four times as fast on a CPU.
        self.depthwise = nn.Conv2d(width, width, (kernel, 1), padding=(padding, 0), groups=width, bias=bias)
        self.norm = MaskedBatchNorm(width)
        self.norm_scale = nn.Parameter(torch.ones(width))
        self.norm_bias = nn.Parameter(torch.zeros(width))
        self.pointwise = nn.Linear(width, width, bias)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self._gated(x, mask)
        if self.past_frames:
            x = F.pad(x, (0, 0, self.past_frames, 0))
        return self._convolved(x, mask)

    def step(self, x: Tensor, mask: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """Return a causal module's output for one chunk, and the past of the next chunk."""
        joined, past = after_past(past, self._gated(x, mask), x.shape[1])
        return self._convolved(joined, mask), past

    def _gated(self, x: Tensor, mask: Tensor) -> Tensor:
        x = F.glu(self.gated(x))
        return x * mask.to(x.dtype)

    def _convolved(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.depthwise(x[:, :, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(2)
        x = torch.addcmul(self.norm_bias, self.norm(x, mask), self.norm_scale)
        return self.pointwise(F.silu(x))


class ConformerBlock(nn.Module):
    """Adds four modules' outputs to its input, one after another. A layer norm precedes each, and one follows all.

    Args:
        width: The number of channels.
        first_feed_forward: The first module, whose output counts half.
        attention: The second module.
        convolution: The third module.
        last_feed_forward: The fourth module, whose output counts half.
        dropout: The probability of dropout on each module's output.
    """

    def __init__(
        self,
        width: int,
        first_feed_forward: FeedForward,
        attention: SelfAttention,
        convolution: Convolution,
        last_feed_forward: FeedForward,
        dropout: float,
    ) -> None:
        super().__init__()
        self.first_feed_forward_norm = nn.LayerNorm(width)
        self.first_feed_forward = first_feed_forward
        self.attention_norm = nn.LayerNorm(width)
        self.attention = attention
        self.convolution_norm = nn.LayerNorm(width)
        self.convolution = convolution
        self.last_feed_forward_norm = nn.LayerNorm(width)
        self.last_feed_forward = last_feed_forward
        self.final_norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)
        last_layers = first_feed_forward.contract, attention.merge, convolution.pointwise, last_feed_forward.contract
        with torch.no_grad():
            for layer in last_layers:
                layer.weight.mul_(_INITIAL_SHARE)

    def forward(self, x: Tensor, mask: Tensor, positions: Tensor, chunk: int = 0) -> Tensor:
        """Transform x (B, T, width). The other arguments are those of `SelfAttention.forward`."""
        x = x.add(self.dropout(self.first_feed_forward(self.first_feed_forward_norm(x))), alpha=0.5)
        x = x + self.dropout(self.attention(self.attention_norm(x), mask, positions, chunk))
        x = x + self.dropout(self.convolution(self.convolution_norm(x), mask))
        x = x.add(self.dropout(self.last_feed_forward(self.last_feed_forward_norm(x))), alpha=0.5)
        return self.final_norm(x)

    def step(self, x: Tensor, mask: Tensor, positions: Tensor, past: BlockPast) -> tuple[Tensor, BlockPast]:
        """Transform one chunk of a stream, without dropout. `mask` and `positions` cover the past keys and then x."""
        x = x.add(self.first_feed_forward(self.first_feed_forward_norm(x)), alpha=0.5)
        attended, keys, values = self.attention.step(self.attention_norm(x), mask, positions, past.keys, past.values)
        x = x + attended
        own_mask = mask[:, past.keys.shape[1] :]
        convolved, inputs = self.convolution.step(self.convolution_norm(x), own_mask, past.convolution_inputs)
        x = x + convolved
        x = x.add(self.last_feed_forward(self.last_feed_forward_norm(x)), alpha=0.5)
        return self.final_norm(x), BlockPast(keys, values, inputs)
