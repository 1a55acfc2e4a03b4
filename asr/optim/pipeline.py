"""The optimizer that every rule extends."""

import importlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr.errors import SettingError, UserError, check_choice, check_range
from asr.ops import kernels
from asr.ops.update import tables
from asr.optim import _stock
from asr.optim._layout import Layout, members
from asr.optim._sharding import check_elementwise
from asr.optim._step import Step
from asr.optim.constraints import semi_orthogonal
from asr.optim.report import StepReport
from asr.parallel import shards

BOUNDS = ("max_grad_value", "max_grad_norm", "max_change_per_layer", "max_change")
_WHOLE_MODEL = ("max_grad_norm", "max_change")


class Pipeline(torch.optim.Optimizer):
    """The base of every optimizer here, which gives any update rule the same clipping, caps and report.

    A step measures the gradient, clips it, computes the rule's direction, limits the change, applies it, and applies
    any constraints. A subclass supplies the rule by `init` and `direction`. Afterwards, `report` says what was done.
    Parameters may be DTensors, also beside plain tensors. Every norm is then that of the whole model, on every rank.

    Args:
        params: The parameters, named parameters or parameter groups, as for any torch optimizer.
        defaults: The rule's own settings, `lr` among them.
        max_grad_value: Each element of the gradient is clamped to ± this, before the gradient's norm is measured.
            `inf` turns this off.
        max_grad_norm: The gradient is scaled down so that its norm over all groups is at most this. `inf` turns this
            off.
        max_change_per_layer: Each layer's step, learning rate included, is scaled down so that its norm is at most
            this. A parameter group may have its own value. `inf` turns this off.
        max_change: After the per-layer caps, the whole model's step is scaled down so that its norm is at most this.
            `inf` turns this off.
        layers: What the per-layer cap and the report count as one layer. With `tensor`, it is each tensor. With
            `module`, it is a weight together with its bias, which needs named parameters.
    """

    report: StepReport
    _step_supports_amp_scaling = True  # GradScaler then leaves unscaling and skipping to us, and need not wait
    _moments: ClassVar[tuple[str, ...]] = ()  # the state that a built-in rule's kernels work on

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        max_grad_value: float = math.inf,
        max_grad_norm: float = math.inf,
        max_change_per_layer: float = math.inf,
        max_change: float = math.inf,
        layers: str = "tensor",
    ) -> None:
        bounds = zip(BOUNDS, (max_grad_value, max_grad_norm, max_change_per_layer, max_change), strict=True)
        defaults = {**defaults, **dict(bounds), "layers": layers}
        self.check(defaults)
        self._constraints: list[tuple[list[Tensor], Callable[[Tensor], Tensor], int]] = []
        self._constrained_steps = 0  # counted on the host, skipped steps included, so that no step waits for a GPU
        self._engine: Any = None
        self._checked_for_shards = False
        super().__init__(params, defaults)
        if not self._layout.slots:
            raise UserError("the optimizer got no parameters")
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device=self._layout.slots[0].param.device)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_moments" not in vars(cls) and ("direction" in vars(cls) or "init" in vars(cls)):
            cls._moments = ()  # a changed rule must not run its parent's kernels

    def init(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Return the rule's initial state for one tensor. `weight` is at least float32, so `zeros_like` is too."""
        return {}

    def direction(self, weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        """Return the direction of one tensor's step. Within the caps, `lr` times this is subtracted from the weight.

        Update `state` in place, and do not change `weight`. `gradient` is a clipped copy of the gradient.
        `state["step"]` counts this tensor's updates, this one included.
        """
        finite = torch.ones((), dtype=torch.bool, device=weight.device)
        return self._many_directions([weight], [gradient.clone()], [state], group, finite)[0]

    def check(self, group: dict[str, Any]) -> None:
        """Raise a ValueError for a setting out of range. A rule extends this for its own."""
        check_range("lr", float(group["lr"]), 0)
        check_choice("layers", group["layers"], "tensor", "module")
        for name in BOUNDS:
            if group[name] is None or not group[name] > 0:
                raise SettingError(name, group[name], "above 0; inf turns it off")

    def constrain(
        self, weights: Iterable[Tensor], constraint: Callable[[Tensor], Tensor] = semi_orthogonal, period: int = 1
    ) -> None:
        """Apply `constraint` to `weights` after the first step, and after every `period` steps from then on.

        The constraint maps a stack of equally shaped weights to new ones.
        """
        check_range("period", period, 1)
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape, weight.dtype].append(weight)
        self._constraints += [(alike, constraint, period) for alike in by_shape.values()]

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The name of each layer, in the order of the report's per-layer figures."""
        return self._layout.layer_names

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """The name of each tensor, in the order of the report's trust ratios."""
        return self._layout.tensor_names

    @property
    def layer_caps(self) -> tuple[float, ...]:
        """The `max_change_per_layer` of each layer, which is the smallest among those of its tensors' groups."""
        caps = [math.inf] * len(self.layer_names)
        for slot in self._layout.slots:
            caps[slot.layer] = min(caps[slot.layer], self.param_groups[slot.group]["max_change_per_layer"])
        return tuple(caps)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = {**(self.param_groups[0] if self.param_groups else self.defaults), **param_group}
        self.check({**self.defaults, **param_group})
        _check_whole_model([*self.param_groups[:1], group])
        super().add_param_group({**{name: group[name] for name in _WHOLE_MODEL}, **param_group})
        try:
            layout = Layout.of(self.param_groups)
            self._check_parameters(layout)
        except UserError:
            self.param_groups.pop()
            raise
        self._layout = layout

    def _check_parameters(self, layout: Layout) -> None:
        """Raise `UserError` if the rule cannot update one of the parameters."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._take(self._describe_step())
        if self._constraints:
            self._apply_constraints()
        return loss

    def _take(self, step: Step) -> None:
        """Change the weights and write the report. The constraints are not applied."""
        engine = self._fused_engine(step)
        if engine is not None:
            values = engine.run(step)
            torch.autograd.graph.increment_version([slot.param for slot in step.active])
        else:
            values = _stock.run(step, self._stock_directions)
        self.report = StepReport(values, self.layer_names, self.tensor_names)

    def _describe_step(self) -> Step:
        """Collect the tensors that have a gradient, with their gradients and states."""
        _check_whole_model(self.param_groups)
        if members(self.param_groups) != self._layout.members:  # the user has edited a group's list
            self._layout = Layout.of(self.param_groups)
        sharded = self._layout.sharding is not None
        if sharded and not self._checked_for_shards:
            check_elementwise(self._rule_name(), self._trial_steps)
            self._checked_for_shards = True
        active = []
        gradients = []
        states = []
        dtypes: set[torch.dtype | None] = set()
        for slot in self._layout.slots:  # on a GPU, this loop is a good part of a small model's step
            param = slot.param
            gradient = param.grad
            if gradient is None:
                continue
            state = self.state[param]
            dtype = param.dtype
            if sharded:
                gradient = shards.local(shards.placed_like(gradient, param))
                param = shards.local(param)
                slot = replace(slot, param=param)
            if gradient.layout is not torch.strided or dtype.is_complex:
                raise UserError(
                    f"'{self.tensor_names[slot.number]}' has a sparse or complex gradient: make it dense and real"
                )
            if not (gradient.is_contiguous() and param.is_contiguous()):
                if gradient.stride() != param.stride():  # the kernels pair elements by their place in memory
                    gradient = torch.empty_like(param, dtype=gradient.dtype).copy_(gradient)
                if not _is_dense(param):
                    dtypes.add(None)
            if not state:
                state.update(self._new_state(param, self.param_groups[slot.group]))
            dtypes.add(dtype if gradient.dtype is dtype else None)
            active.append(slot)
            gradients.append(gradient)
            states.append(state)
        device = self._layout.slots[0].param.device
        if self.skipped_steps.device != device:  # the model has been moved
            self.skipped_steps = self.skipped_steps.to(device)
            self._engine = None
        groups = [self._describe(group) for group in self.param_groups]
        return Step(self._layout, active, gradients, states, groups, self._grad_scale(), self.skipped_steps, dtypes)

    def _grad_scale(self) -> Tensor | None:
        """Return a GradScaler's factor, or NaN if it saw an overflow, which a user's clamp may since have hidden."""
        scale = getattr(self, "grad_scale", None)
        overflowed = getattr(self, "found_inf", None)
        if not isinstance(overflowed, Tensor):
            return scale
        return torch.where(overflowed > 0, torch.nan, 1.0 if scale is None else scale).float().reshape(())

    def _new_state(self, param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return {
            "step": torch.zeros((), dtype=torch.float32, device=param.device),
            **self.init(_stock.widened(param), group),
        }

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        """Return a parameter group's settings as the kernels read them. `rule` holds those of the rule."""
        return tables.Group(group["lr"], *(group[name] for name in BOUNDS), **rule)

    def _stock_directions(self, step: Step, batches: list[_stock.Alike], finite: Tensor) -> list[Tensor]:
        """Return the direction of each active tensor, computed in stock torch."""
        if not self._moments:
            gradients = _stock.in_step_order(batches, [batch.gradients for batch in batches])
            return self._directions(step, gradients) if finite else gradients
        directions = []
        for batch in batches:
            weights = [_stock.widened(step.active[row].param) for row in batch.rows]
            states = [step.states[row] for row in batch.rows]
            torch._foreach_add_([state["step"] for state in states], [finite.float()] * len(states))
            group = self.param_groups[batch.group]
            directions.append(self._many_directions(weights, batch.gradients, states, group, finite))
        return _stock.in_step_order(batches, directions)

    def _many_directions(
        self, weights: list[Tensor], gradients: list[Tensor], states: list[dict[str, Any]], group: dict[str, Any],
        finite: Tensor,
    ) -> list[Tensor]:  # fmt: skip
        """Compute a built-in rule's `direction` for several tensors of one dtype, changing `gradients` at will.

        Unless `finite` is true, the gradients are 0 and the state must stay as it is.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `direction`")

    def _directions(self, step: Step, gradients: list[Tensor]) -> list[Tensor]:
        """Return the directions of a rule that has no kernels, one tensor at a time."""
        directions = []
        for slot, gradient, state in zip(step.active, gradients, step.states, strict=True):
            state["step"] += 1
            weight = _stock.widened(slot.param)
            directions.append(self.direction(weight, gradient, state, self.param_groups[slot.group]))
        return directions

    def _rule_name(self) -> str:
        return type(self).__name__

    def _trial_steps(self, weight: Tensor, gradients: Sequence[Tensor]) -> Tensor:
        """Return `weight` after a step for each of `gradients` by the rule alone, without any bound."""
        group = self.param_groups[0] | {"lr": 0.1}
        state = self._new_state(weight, group)
        for gradient in gradients:
            state["step"] += 1
            weight = weight - self.direction(weight, gradient, state, group)
        return weight

    def _fused_engine(self, step: Step) -> Any:
        """Return the fused kernels' engine if it is chosen, the rule has one, and it covers every tensor."""
        if not self._moments or not step.active or step.device.type not in kernels.FUSED_MODULES:
            return None
        body = kernels.body_name("optimizer", step.device)
        if body == "stock":
            return None
        if self._engine is None:
            self._engine = importlib.import_module(f"asr.optim._fused_{body}").Engine(self._moments)
        subclasses = set(map(type, step.gradients)) - {Tensor}
        if subclasses:
            raise UserError(f"the optimizer cannot take the norm of a {subclasses.pop().__name__}: pass plain tensors")
        return self._engine if step.dtypes <= self._engine.DTYPES else None

    def _apply_constraints(self) -> None:
        skipped = self.report.skipped
        changes = []
        earlier_steps = self._constrained_steps
        self._constrained_steps += 1
        for constrained, constraint, period in self._constraints:
            weights = [weight for weight in constrained if weight.grad is not None]
            if not weights or earlier_steps % period:
                continue
            before = _stock.widened(torch.stack([shards.whole(weight) for weight in weights]))
            with torch.autocast(before.device.type, enabled=False):
                after = torch.where(skipped, before, constraint(before))
            own_parts = [shards.own_part(new, weight) for new, weight in zip(after, weights, strict=True)]
            torch._foreach_copy_([shards.local(weight) for weight in weights], own_parts)
            changes.append(torch.linalg.vector_norm(after - before))
        if changes:
            self.report.constraint_change.copy_(torch.linalg.vector_norm(torch.stack(changes)))

    def state_dict(self) -> dict[str, Any]:
        """Return the state. The per-element state of a DTensor is a DTensor, as in torch's optimizers."""
        saved = super().state_dict()
        if self._layout.sharding is not None:
            states = saved["state"]
            for key, param in self._params_by_key(saved):
                if key in states:
                    states[key] = {name: _distributed_like(value, param) for name, value in states[key].items()}
        return {**saved, "skipped_steps": self.skipped_steps.clone(), "constrained_steps": self._constrained_steps}

    def _params_by_key(self, saved: dict[str, Any]) -> list[tuple[Any, Tensor]]:
        """Pair the key that each parameter has in a state dict with that parameter."""
        pairs: list[tuple[Any, Tensor]] = []
        for saved_group, group in zip(saved["param_groups"], self.param_groups, strict=True):
            pairs += zip(saved_group["params"], group["params"], strict=True)
        return pairs

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or of the matching torch.optim class. Bounds that it lacks stay as they are.

        The state of a DTensor may be given as a whole, plain tensor.
        """
        loaded: dict[str, Any] = {}

        def complete(_: object, given: dict[str, Any]) -> dict[str, Any]:
            mine = self.param_groups
            theirs = given["param_groups"]
            if len(mine) != len(theirs):
                raise ValueError(f"the state has {len(theirs)} parameter groups, and this optimizer has {len(mine)}")
            groups = [{**own, **self._adopt(saved)} for own, saved in zip(mine, theirs, strict=True)]
            for group in groups:
                self.check(group)
            loaded.update(given, param_groups=groups)
            return loaded

        def restore(_: object) -> None:
            # torch has cast the state to each parameter's dtype, which would round a bf16 model's moments.
            for saved, group in zip(loaded["param_groups"], self.param_groups, strict=True):
                for key, param in zip(saved["params"], group["params"], strict=True):
                    state = loaded["state"].get(key)
                    if state:
                        own = {name: _local_part(value, param) for name, value in state.items()}
                        self.state[param] = self._restored_state(shards.local(param), group, own)
            self.skipped_steps.fill_(loaded.get("skipped_steps", 0))
            self._constrained_steps = loaded.get("constrained_steps", 0)

        # Ours are the innermost hooks, so that a user's own hooks see and change what they would in torch.
        with self.register_load_state_dict_pre_hook(complete), self.register_load_state_dict_post_hook(restore, True):
            super().load_state_dict(state_dict)

    def _adopt(self, saved_group: dict[str, Any]) -> dict[str, Any]:
        """Return a saved parameter group's settings in this class's terms."""
        return saved_group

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

    def __getstate__(self) -> dict[str, Any]:
        own = ("skipped_steps", "_constraints", "_constrained_steps")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_constraints" in state and "_constrained_steps" not in state:  # pickled before constraints had a period
            self._constraints = [(weights, constraint, 1) for weights, constraint in state["_constraints"]]
            self._constrained_steps = 0
        self._layout = Layout.of(self.param_groups)
        self._engine = None
        self._checked_for_shards = False


def _distributed_like(value: Any, param: Tensor) -> Any:
    """Turn this rank's per-element state into a DTensor like `param`. Any other state stays as it is."""
    by_element = isinstance(value, Tensor) and value.shape == shards.local(param).shape
    return shards.from_part(value, param) if by_element else value


def _local_part(value: Any, param: Tensor) -> Any:
    """Return this rank's part of saved per-element state. Any other state stays as it is."""
    if shards.is_distributed(value):
        return shards.local(shards.placed_like(value, param))
    return shards.own_part(value, param) if isinstance(value, Tensor) and value.shape == param.shape else value


def _is_dense(tensor: Tensor) -> bool:
    """Return whether the elements fill one run of memory, in whatever order."""
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()


def _check_whole_model(groups: list[dict[str, Any]]) -> None:
    for name in _WHOLE_MODEL:
        if any(group[name] != groups[0][name] for group in groups):
            raise UserError(f"{name} spans all parameter groups, so they cannot differ in it: set it on the optimizer")
