"""Hooks that show a layer's inputs and output derivatives to its preconditioners, in the backward pass.

So a forward pass counts only if a backward pass follows, and it counts once, even if it is computed again.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asr.optim._frameworks import uncompiled
from asr.optim.natural_gradient.layers import spliced_frames
from asr.optim.natural_gradient.stack import Stack

Splice = Callable[[Tensor], Tensor]


@dataclass
class Recording:
    """What the optimizer tells all of its taps.

    Attributes:
        for_update: Whether the coming step updates the estimates.
        masks: The masks of real rows that the user has given, the innermost last.
    """

    for_update: bool = True
    masks: tuple[Tensor, ...] = ()


class Tap:
    """The forward hook of one layer. A copy or a pickle of the layer does not have it."""

    def __init__(self, stack: Stack, member: int, recording: Recording) -> None:
        self.layer = stack.layers[member]
        self.has_rows = False
        self._stack = stack
        self._member = member
        self._recording = recording
        self.watch = torch.compiler.disable(self._watch)
        hooks = self.layer.module._forward_hooks
        # It goes first, since another hook may replace the output.
        self.handle = self.layer.module.register_forward_hook(self, prepend=True, with_kwargs=True)
        vars(hooks)["__reduce_ex__"] = partial(_reduce_without_taps, hooks)

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Any:
        return self.watch(args[0] if args else kwargs["input"], output)

    def _watch(self, x: Tensor, output: Tensor, splice: Splice | None = None) -> Tensor:
        """Return `output`, which the layer makes of `x`, or of `splice(x)`, and await its derivative."""
        weight = self.layer.weight
        if not (output.requires_grad and weight.requires_grad):
            return output
        self._stack.follow_weights()
        in_backward_pass = torch._C._current_graph_task_id() != -1
        if self.has_rows and weight.grad is None and not in_backward_pass:  # the model's own zero_grad has been called
            self._stack.clear(self._member)
            self.has_rows = False
        is_convolution = isinstance(self.layer.module, nn.Conv1d)
        frames_shape = (*output.shape[:-2], output.shape[-1]) if is_convolution else output.shape[:-1]
        real = next((mask for mask in reversed(self._recording.masks) if mask.shape == frames_shape), None)
        return _Watched.apply(output, x.detach().to(output.dtype), partial(self._record, splice, real))

    def _record(self, splice: Splice | None, real: Tensor | None, x: Tensor, derivative: Tensor) -> None:
        module = self.layer.module
        if isinstance(module, nn.Conv1d):
            x = spliced_frames(module, x)
            derivative = derivative.mT
        elif splice is not None:
            x = splice(x)
        if real is not None:
            real = real.reshape(-1)
        for_update = self._recording.for_update
        real = self._stack.outputs.add(self._member, derivative.reshape(-1, derivative.shape[-1]), real, for_update)
        self._stack.inputs.add(self._member, x.reshape(-1, x.shape[-1]), real, for_update)
        self.has_rows = True


class _Watched(torch.autograd.Function):
    """Passes `output` on, and hands `x` and the output's derivative to `record`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, record: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)  # so that activation checkpointing can drop it
        ctx.record = record
        return output.detach()  # a view could not be changed in place, as by a ReLU

    @staticmethod
    @uncompiled
    def backward(ctx: Any, derivative: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            ctx.record(x, derivative)
        return derivative, None, None


def _reduce_without_taps(hooks: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    """Tell `copy` and `pickle` to rebuild a module's table of hooks from all but the taps."""
    return OrderedDict, (), None, None, iter([item for item in hooks.items() if not isinstance(item[1], Tap)])
