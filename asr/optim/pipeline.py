"""The optimizer that every rule extends."""

import importlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr.errors import UserError, check_range
from asr.ops import kernels
from asr.optim import _limits, _stock
from asr.optim._frameworks import UnscalesIfAsked, uncompiled
from asr.optim._groups import ParameterGroups
from asr.optim._layout import Layout, members
from asr.optim._rule import BOUNDS as BOUNDS
from asr.optim._rule import widened
from asr.optim._sharding import check_elementwise
from asr.optim._step import Step
from asr.optim.constraints import semi_orthogonal
from asr.optim.report import StepReport
from asr.parallel import shards


class Pipeline(ParameterGroups):
    """The base of every optimizer here, which gives any update rule the same clipping, caps and report.

    A step measures the gradient, clips it, computes the rule's direction, limits the change, applies it, and applies
    any constraints. A subclass supplies the rule by `init` and `direction`. Afterwards, `report` says what was done.
    Parameters may be DTensors, also beside plain tensors. Every norm is then that of the whole model, on every rank.
    A parameter group may have a `rule` of its own: the name of a built-in one, or a subclass.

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
    _step_supports_amp_scaling = UnscalesIfAsked()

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
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device=self._layout.slots[0].param.device)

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

    @uncompiled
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
            values = engine.run(step, self._clip)
            torch.autograd.graph.increment_version([slot.param for slot in step.active])
        else:
            values = _stock.run(step, self._slot_rule, self._clip, self._directions)
        self.report = StepReport(values, self.layer_names, self.tensor_names)

    def _describe_step(self) -> Step:
        """Collect the tensors that have a gradient, with their gradients and states."""
        self._check_whole_model(self.param_groups)
        if members(self.param_groups) != self._layout.members:  # the user has edited a group's list
            self._layout = Layout.of(self.param_groups)
        sharded = self._layout.sharding is not None
        if sharded and not self._checked_for_shards:
            for group in self.param_groups:
                rule = self._group_rule(group)
                if not rule._is_built_in:
                    check_elementwise(rule._rule_name(), partial(rule._trial_steps, group))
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
                state.update(self._slot_rule(slot)._new_state(param, self.param_groups[slot.group]))
            dtypes.add(dtype if gradient.dtype is dtype else None)
            active.append(slot)
            gradients.append(gradient)
            states.append(state)
        device = self._layout.slots[0].param.device
        if self.skipped_steps.device != device:  # the model has been moved
            self.skipped_steps = self.skipped_steps.to(device)
            self._engine = None
        groups = [self._group_rule(group)._describe(group) for group in self.param_groups]
        scale = self._grad_scale()
        return Step(
            self._layout, active, gradients, states, groups, scale, self.skipped_steps, dtypes, self.param_groups
        )

    def _grad_scale(self) -> Tensor | None:
        """Return a GradScaler's factor, or NaN if it saw an overflow, which a user's clamp may since have hidden."""
        scale = getattr(self, "grad_scale", None)
        overflowed = getattr(self, "found_inf", None)
        if not isinstance(overflowed, Tensor):
            return scale
        return torch.where(overflowed > 0, torch.nan, 1.0 if scale is None else scale).float().reshape(())

    def _clip(self, step: Step, gradient_sums: Tensor) -> _limits.Clip:
        """Decide by how much to scale the gradient, from each active tensor's sum of squares in column 0."""
        return _limits.clip(gradient_sums, step.groups[0].max_grad_norm)

    def _directions(self, step: Step, batches: list[_stock.Batch], finite: Tensor) -> list[Tensor]:
        """Return the direction of each active tensor, computed in stock torch."""
        return _stock.in_step_order(batches, [batch.rule._advance(batch.alike(step), finite) for batch in batches])

    def _fused_engine(self, step: Step) -> Any:
        """Return the fused kernels' engine if it is chosen, all groups' rules share one, and it covers every tensor."""
        if not self._moments or not step.active or step.device.type not in kernels.FUSED_MODULES:
            return None
        if any((rule._moments, rule._engines) != (self._moments, self._engines) for rule in self._group_rules.values()):
            return None
        body = kernels.body_name("optimizer", step.device)
        if body not in self._engines:
            return None
        if self._engine is None:
            self._engine = importlib.import_module(self._engines[body]).Engine(self._moments)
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
            before = widened(torch.stack([shards.whole(weight) for weight in weights]))
            with torch.autocast(before.device.type, enabled=False):
                after = torch.where(skipped, before, constraint(before))
            own_parts = [shards.own_part(new, weight) for new, weight in zip(after, weights, strict=True)]
            torch._foreach_copy_([shards.local(weight) for weight in weights], own_parts)
            changes.append(torch.linalg.vector_norm(after - before))
        if changes:
            self.report.constraint_change.copy_(torch.linalg.vector_norm(torch.stack(changes)))

    def state_dict(self) -> dict[str, Any]:
        counts = {"skipped_steps": self.skipped_steps.clone(), "constrained_steps": self._constrained_steps}
        return {**super().state_dict(), **counts}

    def _load_whole_model_state(self, saved: dict[str, Any]) -> None:
        self.skipped_steps.fill_(saved.get("skipped_steps", 0))
        self._constrained_steps = saved.get("constrained_steps", 0)

    def __getstate__(self) -> dict[str, Any]:
        own = ("skipped_steps", "_constraints", "_constrained_steps")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_constraints" in state and "_constrained_steps" not in state:  # pickled before constraints had a period
            self._constraints = [(weights, constraint, 1) for weights, constraint in state["_constraints"]]
            self._constrained_steps = 0
        self._engine = None
        self._checked_for_shards = False


def _is_dense(tensor: Tensor) -> bool:
    """Return whether the elements fill one run of memory, in whatever order."""
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()
