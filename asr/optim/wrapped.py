"""Any torch.optim class inside the pipeline."""

import copy
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr.errors import UserError
from asr.ops.update import tables
from asr.optim._step import Step
from asr.optim._stock import widened
from asr.optim.pipeline import BOUNDS, Pipeline
from asr.parallel import shards

_OURS = (*BOUNDS, "layers")


class Wrapped(Pipeline):
    """Gives `optimizer_class` the clipping, caps and report. Other arguments go to that class.

    The class steps a float32 copy of the weights on the clipped gradient, and what it changed is the
    proposed step. That costs one copy of the weights, and two more during a step.
    """

    def __init__(self, params: ParamsT, optimizer_class: type[torch.optim.Optimizer], **arguments: Any) -> None:
        closure = inspect.signature(optimizer_class.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise UserError(f"{optimizer_class.__name__} evaluates the loss within its step, which cannot be capped")
        bounds = {name: arguments.pop(name) for name in _OURS if name in arguments}
        # A class's own bound, such as the clip in apex's LAMB, becomes ours, so that it is reported.
        for name, own in inspect.signature(optimizer_class).parameters.items():
            if name in BOUNDS:
                bounds.setdefault(
                    name, own.default if isinstance(own.default, int | float) and own.default else math.inf
                )
                arguments[name] = math.inf
        self._class, self._arguments, self._copies = optimizer_class, arguments, list[Tensor]()
        self._inner: torch.optim.Optimizer | None = None
        self._inner_layout: object = None
        self._stateless: set[int] = set()  # the class has been seen to start these with no state
        probe = optimizer_class([torch.zeros(1, 1, requires_grad=True)], **arguments)  # checks them, fills in defaults
        super().__init__(params, probe.defaults, **bounds)

    def _new_state(self, param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        return super()._describe(group)._replace(lr=1.0)  # the inner step already holds the rate

    def _directions(self, step: Step, gradients: list[Tensor]) -> list[Tensor]:
        inner = self._inner_optimizer()
        for group, inner_group in zip(self.param_groups, inner.param_groups, strict=True):
            inner_group.update(_settings(group))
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
        for group, inner_group in zip(self.param_groups, inner.param_groups, strict=True):
            group.update(_settings(inner_group))  # some classes keep their state there
        return [widened(slot.param) - self._copies[slot.number] for slot in step.active]

    def _rule_name(self) -> str:
        return self._class.__name__

    def _trial(self, weight: Tensor, gradients: Sequence[Tensor]) -> Tensor:
        stand_in = weight.to(self.skipped_steps.device, copy=True).requires_grad_()
        arguments: dict[str, Any] = {**self._arguments, "lr": 0.1}
        optimizer = self._class([stand_in], **arguments)
        for gradient in gradients:
            stand_in.grad = gradient.to(stand_in.device)
            optimizer.step()
        return stand_in.detach()

    def _initial_state(self, stand_in: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Some classes fill their state as they are built."""
        return dict(self._class([{**group, "params": [stand_in]}], **self._arguments).state[stand_in])

    def _inner_optimizer(self) -> torch.optim.Optimizer:
        if self._inner is None or self._inner_layout is not self._layout:
            slots, self._inner_layout, self._stateless = self._layout.slots, self._layout, set()
            self._copies = [widened(shards.local(slot.param).detach()).clone().requires_grad_() for slot in slots]
            groups = [
                {**_settings(group), "params": [self._copies[slot.number] for slot in slots if slot.group == index]}
                for index, group in enumerate(self.param_groups)
            ]
            self._inner = self._class(groups, **self._arguments)
        return self._inner

    def _restored_state(self, param: Tensor, group: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        # torch keeps "step" on the CPU unless the class's kernels count it on the device.
        stays = () if group.get("capturable") or group.get("fused") else ("step",)
        state = copy.deepcopy(saved)
        return {k: v.to(param.device) if isinstance(v, Tensor) and k not in stays else v for k, v in state.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_class": self._class, "_arguments": self._arguments, "_inner": None}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names", *_OURS)}
