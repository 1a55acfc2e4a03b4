"""Layers over padded batches of the shape (B, T, C): utterances, frames and channels.

A `mask` (B, T, 1) is 1 on real frames and 0 on padding. Padding never changes the result for a real frame.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.ops.norm_block import NormSettings, norm_block
from asr.ops.transfer import to_device
from asr.ops.unpadded_linear import skips_padding, unpadded_linear

BYPASS_SCALE = 0.66  # Kaldi's


def frame_mask(lengths: Tensor, like: Tensor) -> Tensor:
    """Return the mask (B, T, 1) of the real frames of `like` (B, T, ...), on its device."""
    frame = torch.arange(like.shape[1], device=like.device)
    return (frame < to_device(lengths, like.device)[:, None])[..., None].float()


def remove_mean(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract each utterance's mean from its features. Return them, with at least one frame, and their mask."""
    if features.shape[1] == 0:
        features = F.pad(features, (0, 0, 0, 1))
    mask = frame_mask(lengths, features)
    mean = (features * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    return features - mean, mask


def splice(x: Tensor, offset: int) -> Tensor:
    """Put each frame t between the frames t - offset and t + offset, with zeros beyond the ends."""
    padded = F.pad(x, (0, 0, abs(offset), abs(offset)))
    earlier = padded[:, : -2 * abs(offset)]
    later = padded[:, 2 * abs(offset) :]
    return torch.cat([earlier, x, later] if offset > 0 else [later, x, earlier], 2)


class _AddShifted(torch.autograd.Function):
    """Adds the thirds of x (B, T, 3C), taking the first from frame t - dilation and the last from t + dilation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dilation: int) -> Tensor:
        ctx.dilation = dilation
        from_earlier, from_own, from_later = x.chunk(3, 2)
        total = from_own.clone(memory_format=torch.contiguous_format)
        total[:, dilation:].add_(from_earlier[:, :-dilation])
        total[:, :-dilation].add_(from_later[:, dilation:])
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return splice(grad, -ctx.dilation), None


def _is_plain(layer: nn.Module) -> bool:
    """Return whether the layer's weight may stand in for a call of it, as long as it has no forward hooks."""
    has_hooks = layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return layer.training and type(layer) is nn.Linear and not has_hooks


def masked_linear(layer: nn.Linear, x: Tensor, mask: Tensor) -> Tensor:
    """Return `layer(x)` on the real frames, for a caller that ignores the padding of the result.

    A layer of another class, or with hooks such as those of tensor parallelism or natural gradient, is called as usual.
    """
    if not _is_plain(layer) or layer._forward_hooks or not skips_padding(x, layer.weight):
        return layer(x)
    return unpadded_linear(x, layer.weight, layer.bias, mask)


def spliced_linear(layer: nn.Linear, x: Tensor, dilation: int, mask: Tensor | None = None) -> Tensor:
    """Return `layer(splice(x, dilation))`, for a layer without a bias that has fewer outputs than inputs.

    In training it multiplies first and shifts the narrow result, which saves copying the wide input three times.
    A layer with hooks, such as those of tensor parallelism, is called as usual, unless they only watch it. Such a hook,
    like natural gradient's, has a method `watch` that takes the input before splicing.
    With a `mask`, x must be 0 on padding, which then need not be multiplied.
    """
    hooks = list(layer._forward_hooks.values())
    watchers = [hook.watch for hook in hooks if hasattr(hook, "watch")]
    if not _is_plain(layer) or len(watchers) < len(hooks):
        return layer(splice(x, dilation))
    weight_by_offset = layer.weight.unflatten(1, (3, -1)).transpose(0, 1).flatten(0, 1)
    if mask is not None and skips_padding(x, weight_by_offset):
        by_offset = unpadded_linear(x, weight_by_offset, None, mask)
    else:
        by_offset = F.linear(x, weight_by_offset)
    output = _AddShifted.apply(by_offset, dilation)
    for watch in watchers:
        output = watch(x, output, dilation)
    return output


class MaskedBatchNorm(nn.Module):
    """Batch norm without scale or shift, as in Kaldi, over real frames only and always in at least float32.

    Args:
        width: The number of channels.
        momentum: The weight of each batch in the running statistics.
        eps: This is added to the variance.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, momentum: float = 0.1, eps: float = 1e-5) -> None:
        super().__init__()
        self.momentum = momentum
        self.eps = eps
        self.frozen = False  # training then uses the running statistics too, and leaves them alone
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(
        self, x: Tensor, mask: Tensor, relu: bool = False, dropout: float = 0.0, bypass: Tensor | None = None
    ) -> Tensor:
        """Normalise x, and set its padding to 0. The steps around the norm are part of it, so that one op does all.

        With `relu`, a ReLU comes first. `dropout` is Kaldi's: each utterance's channels are scaled by factors between
        1 - 2 × dropout and 1 + 2 × dropout that stay the same over time. A `bypass` is scaled and added last.
        """
        gain = self._draw_gain(x, dropout) if dropout else None
        if self.training and not self.frozen:
            settings = NormSettings(relu, BYPASS_SCALE, self.momentum, self.eps)
            return norm_block(x, mask, gain, bypass, self.running_mean, self.running_var, settings)
        x = (x.relu() if relu else x).to(self.running_mean.dtype)
        x = (x - self.running_mean) * (self.running_var + self.eps).rsqrt()
        if gain is not None:
            x = x * gain
        return x * mask if bypass is None else torch.addcmul(BYPASS_SCALE * bypass, x, mask)

    def _draw_gain(self, x: Tensor, dropout: float) -> Tensor:
        """Return the dropout's factor (B, 1, C) for each channel of each utterance."""
        gain = self.running_mean.new_empty(len(x), 1, x.shape[2])
        if torch.compiler.is_compiling():
            # The bounds of `uniform_` are compiled in, so a dropout schedule would recompile at every step.
            return 1 + 2 * dropout * (2 * torch.rand_like(gain) - 1)
        return gain.uniform_(1 - 2 * dropout, 1 + 2 * dropout)
