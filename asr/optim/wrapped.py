"""Any torch.optim class inside the pipeline."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr.errors import UserError, some
from asr.ops.update import tables
from asr.optim._layout import Layout
from asr.optim._rule import BOUNDS, widened
from asr.optim._step import Step
from asr.optim._stock import Batch, in_step_order
from asr.optim._undo import is_at_hand, undone_unless
from asr.optim.pipeline import Pipeline
from asr.parallel import shards

_PIPELINE_SETTINGS = (*BOUNDS, "layers")


class Wrapped(Pipeline):
    """Gives any torch.optim class the pipeline's clipping, caps and report.

    The class takes its step on a float32 copy of the weights, with the clipped gradient. What it changed is the
    proposed step. That costs one copy of the weights, and two more during a step.

    Args:
        params: The parameters, named parameters or parameter groups, as for any torch optimizer.
        optimizer_class: The class that supplies the update rule.
        **arguments: The bounds of `Pipeline`, and the arguments of that class.
    """

    _mixes_with_other_rules = False

    def __init__(self, params: ParamsT, optimizer_class: type[torch.optim.Optimizer], **arguments: Any) -> None:
        closure = inspect.signature(optimizer_class.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise UserError(f"{optimizer_class.__name__} evaluates the loss within its step, which cannot be capped")
        bounds = {name: arguments.pop(name) for name in _PIPELINE_SETTINGS if name in arguments}
        # A class's own bound, such as the clip in apex's LAMB, becomes ours, so that it is reported.
        for name, parameter in inspect.signature(optimizer_class).parameters.items():
            if name in BOUNDS:
                is_on_by_default = isinstance(parameter.default, int | float) and parameter.default != 0
                bounds.setdefault(name, parameter.default if is_on_by_default else math.inf)
                arguments[name] = math.inf
        self._class = optimizer_class
        self._arguments = arguments
        self._copies: list[Tensor] = []
        self._inner: torch.optim.Optimizer | None = None
        self._inner_layout: Layout | None = None
        self._stateless: set[int] = set()  # the tensors that the class has been seen to start with no state
        defaults = self._build_on_dummy(dimensions=2).defaults  # this also checks the arguments
        super().__init__(params, defaults, **bounds)

    def _build_on_dummy(self, dimensions: int) -> torch.optim.Optimizer:
        """Build the class on a tensor of one element."""
        return self._class([torch.zeros((1,) * dimensions, requires_grad=True)], **self._arguments)

    def _check_parameters(self, layout: Layout) -> None:
        # The class meets the real parameters only at the first step, which is too late to refuse them.
        names_by_dimensions = defaultdict(list)
        for slot in layout.slots:
            names_by_dimensions[slot.param.dim()].append(layout.tensor_names[slot.number])
        for dimensions, names in names_by_dimensions.items():
            try:
                self._build_on_dummy(dimensions)
            except ValueError as error:
                raise UserError(
                    f"{self._class.__name__} cannot update the {dimensions}-dimensional parameters {some(names, 3)} "
                    f"({error}). One class updates all parameters of an optimizer, so choose one that takes any shape."
                ) from None

    def _new_state(self, param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        return super()._describe(group)._replace(lr=1.0)  # the inner step already includes the learning rate

    def _directions(self, step: Step, batches: list[Batch], finite: Tensor) -> list[Tensor]:
        gradients = in_step_order(batches, [batch.gradients for batch in batches])
        if is_at_hand(finite) and not finite:
            return gradients
        settings = [_settings(group) for group in self.param_groups]  # some classes keep their state there
        with undone_unless(finite, [*step.states, *settings]):
            self._step_copies(step, gradients, settings)
        for group, updated in zip(self.param_groups, settings, strict=True):
            group.update(updated)
        return [(widened(slot.param) - self._copies[slot.number]).where(finite, 0) for slot in step.active]

    def _step_copies(self, step: Step, gradients: list[Tensor], settings: list[dict[str, Any]]) -> None:
        """Have the class take its step on the copies of the weights. It may change each group's `settings`."""
        inner = self._inner_optimizer()
        for own, inner_group in zip(settings, inner.param_groups, strict=True):
            inner_group.update(own)
        for slot, gradient, state in zip(step.active, gradients, step.states, strict=True):
            stand_in = self._copies[slot.number]
            stand_in.copy_(slot.param)
            stand_in.grad = gradient
            if not state and slot.number not in self._stateless:
                state.update(self._initial_state(stand_in, inner.param_groups[slot.group]))
                if not state:
                    self._stateless.add(slot.number)
            inner.state[stand_in] = state
        inner.step()
        inner.zero_grad()
        for own, inner_group in zip(settings, inner.param_groups, strict=True):
            own.update(_settings(inner_group))

    def _rule_name(self) -> str:
        return self._class.__name__

    def _trial_steps(self, group: dict[str, Any], weight: Tensor, gradients: Sequence[Tensor]) -> Tensor:
        stand_in = weight.to(self.skipped_steps.device, copy=True).requires_grad_()
        arguments: dict[str, Any] = {**self._arguments, "lr": 0.1}
        optimizer = self._class([stand_in], **arguments)
        for gradient in gradients:
            stand_in.grad = gradient.to(stand_in.device)
            optimizer.step()
        return stand_in.detach()

    def _initial_state(self, stand_in: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Return the state that the class gives a tensor as it is built. Most classes give it none until a step."""
        return dict(self._class([{**group, "params": [stand_in]}], **self._arguments).state[stand_in])

    def _inner_optimizer(self) -> torch.optim.Optimizer:
        """Return the class's optimizer over the copies of the weights, built anew if the parameters have changed."""
        if self._inner is None or self._inner_layout is not self._layout:
            slots = self._layout.slots
            self._inner_layout = self._layout
            self._stateless = set()
            self._copies = [widened(shards.local(slot.param).detach()).clone().requires_grad_() for slot in slots]
            groups = [
                {**_settings(group), "params": [self._copies[slot.number] for slot in slots if slot.group == index]}
                for index, group in enumerate(self.param_groups)
            ]
            self._inner = self._class(groups, **self._arguments)
        return self._inner

    def _restored_state(self, param: Tensor, group: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        # torch keeps "step" on the CPU unless the class's kernels count it on the device.
        counts_on_device = group.get("capturable") or group.get("fused")
        state = copy.deepcopy(saved)
        for key, value in state.items():
            if isinstance(value, Tensor) and (key != "step" or counts_on_device):
                state[key] = value.to(param.device)
        return state

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_class": self._class, "_arguments": self._arguments, "_inner": None}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a parameter group that are settings of the wrapped class."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names", *_PIPELINE_SETTINGS)}
