"""Hooks that show a layer's inputs and output derivatives to its preconditioners, in the backward pass.

So a forward pass counts only if a backward pass follows, and it counts once, even if it is computed again.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asr.optim._frameworks import uncompiled
from asr.optim.natural_gradient.rows import Rows, SplicedRows, convolution_rows
from asr.optim.natural_gradient.stack import Stack


@dataclass
class Recording:
    """What the optimizer tells all of its taps.

    Attributes:
        for_update: Whether the coming step updates the estimates.
        masks: The masks of real rows that the user has given, the innermost last.
        frame_shapes: The shapes that a mask would have fitted, since the outermost one was given.
    """

    for_update: bool = True
    masks: tuple[Tensor, ...] = ()
    frame_shapes: set[tuple[int, ...]] = field(default_factory=set)


class Tap:
    """The forward hook of one layer. A copy or a pickle of the layer does not have it."""

    def __init__(self, stack: Stack, member: int, recording: Recording) -> None:
        self.layer = stack.layers[member]
        self.has_rows = False
        self._stack = stack
        self._member = member
        self._recording = recording
        self._backward_pass = -1  # the number of the latest one that has recorded rows
        module = self.layer.module
        # It goes first, since another hook may replace the output.
        self.handle = module.register_forward_hook(self, prepend=True, with_kwargs=True)
        for table in module._forward_hooks, module._forward_hooks_with_kwargs:
            vars(table)["__reduce_ex__"] = partial(_reduce_without_taps, table, module._forward_hooks)

    def is_unseen(self) -> bool:
        """Return whether no rank has shown frames to the layer, once their sums are added up. This waits for a GPU."""
        return not self.has_rows and not self._stack.frame_count(self._member)

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Any:
        return self.watch(args[0] if args else kwargs["input"], output)

    @uncompiled
    def watch(self, x: Tensor, output: Tensor, dilation: int = 0) -> Tensor:
        """Return the layer's `output` for `x`, and await its derivative. A `dilation` is that of `SplicedRows`."""
        if not (output.requires_grad and self.layer.weight.requires_grad and output.numel()):
            return output
        self._stack.follow_weights()
        real = self._given_mask(output) if self._recording.masks else None
        return _Watched.apply(output, x.detach().to(output.dtype), partial(self._record, dilation, real))

    def _given_mask(self, output: Tensor) -> Tensor | None:
        is_convolution = isinstance(self.layer.module, nn.Conv1d)
        frames_shape = (*output.shape[:-2], output.shape[-1]) if is_convolution else output.shape[:-1]
        self._recording.frame_shapes.add(tuple(frames_shape))
        return next((mask.flatten() for mask in reversed(self._recording.masks) if mask.shape == frames_shape), None)

    def _record(self, dilation: int, real: Tensor | None, x: Tensor, derivative: Tensor) -> None:
        backward_pass = torch._C._current_graph_task_id()
        # The rows of earlier passes count only as long as their gradient does, which the model's own zero_grad drops.
        if self.has_rows and backward_pass != self._backward_pass and self.layer.weight.grad is None:
            self._stack.clear(self._member)
        self._backward_pass = backward_pass
        module = self.layer.module
        x = x.to(self._stack.dtype)
        derivative = derivative.to(self._stack.dtype)
        if isinstance(module, nn.Conv1d):
            inputs = convolution_rows(module, x)
            derivative = derivative.mT
        else:
            inputs = SplicedRows(x, dilation) if dilation else Rows(x)
        self._stack.add_frames(self._member, inputs, Rows(derivative), real, self._recording.for_update)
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
        device = x.device.type
        # Entering the context takes as long as a small layer's product, and few loops call `backward` under autocast.
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            ctx.record(x, derivative.detach())
        return derivative, None, None


def _reduce_without_taps(table: dict[int, Any], hooks: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    """Tell `copy` and `pickle` to rebuild a table that goes by the ids of a module's `hooks`, without the taps."""
    kept = [(key, value) for key, value in table.items() if not isinstance(hooks.get(key), Tap)]
    return OrderedDict, (), None, None, iter(kept)
