"""The preconditioners of a whole model, and the schedule by which their estimates are updated."""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from asr.errors import UserError, some
from asr.optim.natural_gradient.layers import Layer
from asr.optim.natural_gradient.stack import Stack
from asr.optim.natural_gradient.taps import Recording, Tap

_FORMAT = 1
_FIRST_UPDATES = 10
_UPDATE_PERIOD = 4


def _is_due(passes: int) -> bool:
    return passes <= _FIRST_UPDATES or (passes - _FIRST_UPDATES) % _UPDATE_PERIOD == 0


class ModelPreconditioners:
    """Watches some layers, until `remove_hooks` is called or this object is dropped."""

    def __init__(self, layers: list[Layer], device: torch.device) -> None:
        self.layers = layers
        self.recording = Recording()
        self._stacks = Stack.all_of(layers)
        self._watched = [stack for stack in self._stacks if stack.by_frames]
        self._taps = [
            Tap(stack, member, self.recording) for stack in self._watched for member in range(len(stack.layers))
        ]
        self.remove_hooks = weakref.finalize(self, _remove, [tap.handle for tap in self._taps])
        # Only the device knows at once whether a pass was skipped. The host counts them all, so it finds an update due
        # too early at worst, and it corrects its count then.
        self._passes = torch.zeros((), dtype=torch.int64, device=device)
        self._passes_at_most = 0
        self._is_updating = False

    def follow_model(self, device: torch.device) -> None:
        """Move the state to the model's device, in case the model has been moved."""
        self._passes = self._passes.to(device)
        for stack in self._stacks:
            stack.follow_weights()

    def complete_sums(self, derivative_factor: Tensor | float, group: Any) -> None:
        """Multiply the recorded derivatives by a factor, and add up the rows of all data-parallel ranks."""
        if isinstance(derivative_factor, Tensor) or derivative_factor != 1:
            for stack in self._watched:
                stack.outputs.rescale(derivative_factor)
        if not (self._watched and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1):
            return
        sums = [tensor for stack in self._watched for tensor in stack.sums(self.recording.for_update)]
        flat = torch.cat([tensor.reshape(-1) for tensor in sums])
        dist.all_reduce(flat, group=group)
        for tensor, total in zip(sums, flat.split([tensor.numel() for tensor in sums]), strict=True):
            tensor.copy_(total.view_as(tensor))

    def precondition(self, gradients: Mapping[int, Tensor], factor: Tensor) -> dict[int, Tensor]:
        """Return the layers' gradients, times `factor` and preconditioned. A factor of NaN marks a skipped pass."""
        self._is_updating = self.recording.for_update and _is_due(int(self._passes)) and bool(factor.isfinite())
        if self._is_updating:
            self._warn_of_unseen_layers(gradients)
        preconditioned: dict[int, Tensor] = {}
        for stack in self._stacks:
            preconditioned |= stack.precondition(gradients, factor, self._is_updating)
        return preconditioned

    def _warn_of_unseen_layers(self, gradients: Mapping[int, Tensor]) -> None:
        unseen = [tap.layer for tap in self._taps if id(tap.layer.weight) in gradients and tap.is_unseen()]
        names = [layer.name for layer in unseen if gradients[id(layer.weight)].any()]
        if names:
            warnings.warn(
                f"{some(names)} got a gradient without being called, so natural gradient cannot see the frames. Set "
                "`used_without_calling = True` on each such module before building the optimizer.",
                stacklevel=2,
            )

    def finish_pass(self, skipped: Tensor, frozen: bool) -> None:
        """Update the estimates if that is due, unless they are `frozen`, and forget the rows."""
        if self._is_updating and not frozen and not skipped:
            for stack in self._stacks:
                stack.inputs.update()
                stack.outputs.update()
        self._passes.add_(~skipped)
        self._expect(int(self._passes) if self.recording.for_update else self._passes_at_most + 1)
        self.clear()

    def _expect(self, passes: int) -> None:
        self._passes_at_most = passes
        self.recording.for_update = _is_due(passes)

    def clear(self) -> None:
        """Forget the rows that have been recorded since the last step."""
        for stack in self._stacks:
            stack.clear()
        for tap in self._taps:
            tap.has_rows = False

    def state_dict(self, numbers: Mapping[int, int]) -> dict[str, Any]:
        """Return the estimates, each under the number that `numbers` has for the id of its layer's weight."""
        layers = {}
        for stack in self._stacks:
            for layer, inputs, outputs in zip(stack.layers, stack.inputs.states(), stack.outputs.states(), strict=True):
                layers[str(numbers[id(layer.weight)])] = {"inputs": inputs, "outputs": outputs}
        return {"format": _FORMAT, "passes": int(self._passes), "layers": layers}

    def load_state_dict(self, state: Mapping[str, Any], numbers: Mapping[int, int]) -> None:
        """Take over what `state_dict` returned. A layer that it lacks starts anew."""
        if state["format"] > _FORMAT:
            raise UserError("the optimizer's preconditioners were saved by a newer version of asr: upgrade it")
        for stack in self._stacks:
            saved = [state["layers"].get(str(numbers[id(layer.weight)]), {}) for layer in stack.layers]
            stack.inputs.load_states([layer.get("inputs") for layer in saved])
            stack.outputs.load_states([layer.get("outputs") for layer in saved])
        self._passes.fill_(state["passes"])
        self._expect(state["passes"])
        self.clear()


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
