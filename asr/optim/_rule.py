"""The part of an optimizer that turns gradients into directions, and what that part is given to work on."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from asr.errors import SettingError, check_choice, check_range
from asr.ops.update import tables
from asr.optim._sharding import Sharding
from asr.optim._undo import is_at_hand, undone_unless

BOUNDS = ("max_grad_value", "max_grad_norm", "max_change_per_layer", "max_change")


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in the precision that a step is computed in, which is at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Alike(NamedTuple):
    """Tensors that share a parameter group, a rule and a dtype, which torch's `_foreach` ops take in one launch."""

    group: dict[str, Any]
    weights: list[Tensor]  # this rank's parts, in at least float32
    gradients: list[Tensor]  # clipped copies, which the rule may change
    states: list[dict[str, Any]]
    params: list[Tensor]  # the whole parameters, which may be DTensors
    numbers: list[int]  # their places in the optimizer
    sharding: Sharding | None

    def over_ranks(self, sums: Tensor) -> Tensor:
        """Turn a row of sums for this rank's part of each tensor into a row for the whole tensor."""
        return sums if self.sharding is None else self.sharding.total_of(sums, self.numbers)


class Rule:
    """An update rule. A user's rule defines `direction`, and a built-in one `_many_directions`."""

    _moments: ClassVar[tuple[str, ...]] = ()  # the state that a built-in rule's kernels work on
    _engines: ClassVar[dict[str, str]] = {"cpu": "asr.optim._fused_cpu", "gpu": "asr.optim._fused_gpu"}  # by body
    _mixes_with_other_rules: ClassVar[bool] = True  # whether it may serve some parameter groups, and others the rest
    _has_trust_ratios: ClassVar[bool] = False
    _is_built_in: ClassVar[bool] = False  # if so, it is right on shards, and keeps its state through a skipped step

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_many_directions" in vars(cls):
            cls._is_built_in = True
        elif "_moments" not in vars(cls) and ("direction" in vars(cls) or "init" in vars(cls)):
            cls._moments = ()  # a changed rule must not run its parent's kernels
            cls._is_built_in = False

    def init(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Return the rule's initial state for one tensor. `weight` is at least float32, so `zeros_like` is too."""
        return {}

    def direction(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        """Return the direction of one tensor's step. Within the caps, `lr` times this is subtracted from the weight.

        Update `state` in place, and do not change `weight`. `gradient` is a clipped copy of the gradient.
        `state["step"]` counts this tensor's updates, this one included.
        """
        alone = Alike(group, [weight], [gradient.clone()], [state], [weight], [0], None)
        return self._many_directions(alone, torch.ones((), dtype=torch.bool, device=weight.device))[0]

    def check(self, group: dict[str, Any]) -> None:
        """Raise a ValueError for a setting out of range. A rule extends this for its own."""
        check_range("lr", float(group["lr"]), 0)
        check_choice("layers", group["layers"], "tensor", "module")
        for name in BOUNDS:
            if group[name] is None or not group[name] > 0:
                raise SettingError(name, group[name], "above 0; inf turns it off")

    def _check_group(self, group: dict[str, Any]) -> None:
        """Raise `UserError` if the settings of a group that has just been added do not suit its parameters."""

    def _many_directions(self, alike: Alike, finite: Tensor) -> list[Tensor]:
        """Compute a built-in rule's `direction` for several tensors.

        Unless `finite` is true, the gradients are 0, the state must stay as it is, and the result must be finite.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `direction`")

    def _advance(self, alike: Alike, finite: Tensor) -> list[Tensor]:
        """Count the step, update the state and return the directions. Unless `finite` is true, no state changes."""
        if self._is_built_in:
            torch._foreach_add_([state["step"] for state in alike.states], [finite.float()] * len(alike.states))
            return self._many_directions(alike, finite)
        if is_at_hand(finite) and not finite:
            return alike.gradients
        directions = []
        for weight, gradient, state in zip(alike.weights, alike.gradients, alike.states, strict=True):
            with undone_unless(finite, [state]):
                state["step"] += 1
                direction = self.direction(weight, gradient, state, alike.group)
            directions.append(direction.where(finite, 0))  # the rule may have divided by the gradient's norm of 0
        return directions

    def _rule_for(self, param: Tensor, name: str, group: dict[str, Any]) -> "Rule":
        """Return the rule that updates this parameter. A rule that suits only some shapes hands the others on."""
        return self

    def _new_state(self, param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return {"step": torch.zeros((), dtype=torch.float32, device=param.device), **self.init(widened(param), group)}

    def _restored_state(self, param: Tensor, group: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """Return one tensor's state, filled from `saved`, in the dtype and on the device that a step needs."""
        state = self._new_state(param, group)
        for key, value in {"step": 1, **saved}.items():  # torch's SGD has state only after a step, but no count
            if isinstance(state.get(key), Tensor):
                if isinstance(value, Tensor) and value.shape != state[key].shape:
                    raise ValueError(
                        f"the saved '{key}' is {tuple(value.shape)}, but its parameter is {tuple(param.shape)}"
                    )
                state[key].copy_(torch.as_tensor(0 if value is None else value))
            else:
                state[key] = value.to(param.device, copy=True) if isinstance(value, Tensor) else value
        return state

    def _adopt(self, saved_group: dict[str, Any]) -> dict[str, Any]:
        """Return a saved parameter group's settings in this class's terms."""
        return saved_group

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        """Return a parameter group's settings as the kernels read them. `rule` holds those of the rule."""
        return tables.Group(group["lr"], *(group[name] for name in BOUNDS), **rule)

    def _rule_name(self) -> str:
        return type(self).__name__

    def _trial_steps(self, group: dict[str, Any], weight: Tensor, gradients: Sequence[Tensor]) -> Tensor:
        """Return `weight` after a step for each of `gradients` by the rule alone, without any bound."""
        group = group | {"lr": 0.1}
        state = self._new_state(weight, group)
        for gradient in gradients:
            state["step"] += 1
            weight = weight - self.direction(weight, gradient, state, group)
        return weight
