"""SGD with Kaldi's online natural gradient, max-change and backstitch."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from asr.errors import SettingError, UserError, check_range, some
from asr.ops.transfer import to_device
from asr.ops.update import tables
from asr.optim._frameworks import uncompiled
from asr.optim._layout import Layout
from asr.optim._step import Step
from asr.optim.natural_gradient.clipping import Clipped, clipped
from asr.optim.natural_gradient.layers import find_layers
from asr.optim.natural_gradient.model_state import ModelPreconditioners
from asr.optim.pipeline import Pipeline
from asr.optim.sgd import SgdMaxChange

_PLAIN_MOMENTUM = {"dampening": 0.0, "nesterov": False, "cap_momentum": False}
_WHOLE_MODEL = ("backstitch", "backstitch_interval")


class _Pass(NamedTuple):
    """How one pass over a batch changes the weights. A step has one pass, or two with backstitch."""

    stride: float = 1.0  # multiplies the gradient's part of the change, and the caps; negative for a step uphill

    @property
    def goes_back(self) -> bool:
        return self.stride < 0


class NaturalGradientSgd(SgdMaxChange):
    """Kaldi's optimizer: SGD whose linear and convolution layers are preconditioned, with max-change.

    Each such layer has running estimates of the covariance of its inputs and of its output derivatives, and its
    gradient is damped in their strongest directions. All other parameters take plain SGD. A frame whose derivative is
    all zeros counts as padding; see `real_rows`. Under torch.distributed, each step adds up the frames of all ranks.

    Args:
        model: The model, whose layers get hooks for as long as the optimizer exists.
        lr: The learning rate. In a recipe, this is the schedule's peak.
        momentum: The step is a moving average with this decay. As in Kaldi, it does not raise the effective learning
            rate.
        weight_decay: This times the weights is added to the preconditioned gradient, before the caps.
        rank_in: The largest rank of the estimate for a layer's inputs. It is at most half their number.
        rank_out: The largest rank of the estimate for a layer's outputs. It is at most half their number.
        max_change_per_layer: Each layer's step, learning rate included, is scaled down so that its norm is at most
            this. `inf` turns this off.
        max_change: After the per-layer caps, the whole model's step is scaled down so that its norm is at most this.
            `inf` turns this off.
        backstitch: A backstitch step first goes this fraction of a step uphill, computes the gradient again there, and
            then goes 1 plus this fraction of a step downhill. 0 turns this off. It needs a momentum of 0.
        backstitch_interval: Every step whose number is a multiple of this, counted from 0, is a backstitch step.
        params: The named parameters or parameter groups to train. Without it, these are all of the model's.

    Attributes:
        loss_scale: The factor by which the loss of the backward passes differs from a sum over frames, such as 1/N for
            a mean. It matters only if it varies between steps or makes the derivatives smaller than about 1e-4.
        process_group: The data-parallel ranks. None stands for all ranks.
    """

    loss_scale: float = 1.0
    process_group: Any = None
    _pass = _Pass()
    _mixes_with_other_rules = False  # the gradients that it hands on already include the learning rate

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        rank_in: int = 20,
        rank_out: int = 80,
        max_change_per_layer: float = 0.75,
        max_change: float = 2.0,
        *,
        l2: float = 0.0,
        backstitch: float = 0.0,
        backstitch_interval: int = 1,
        max_grad_value: float = math.inf,
        max_grad_norm: float = math.inf,
        layers: str = "module",
        params: ParamsT | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UserError("NaturalGradientSgd needs each layer's inputs: pass the model itself, not its parameters")
        self._model = model
        self._steps = 0
        self._preconditioners: ModelPreconditioners
        if isinstance(model, nn.parallel.DistributedDataParallel):
            self.process_group = model.process_group
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, l2=l2, rank_in=rank_in, rank_out=rank_out)
        Pipeline.__init__(
            self,
            model.named_parameters() if params is None else params,
            dict(defaults, backstitch=backstitch, backstitch_interval=backstitch_interval, **_PLAIN_MOMENTUM),
            max_grad_value=max_grad_value,
            max_grad_norm=max_grad_norm,
            max_change_per_layer=max_change_per_layer,
            max_change=max_change,
            layers=layers,
        )
        self._watch_model(None)

    def check(self, group: dict[str, Any]) -> None:
        super().check(group)
        for name in "rank_in", "rank_out", "backstitch_interval":
            if not isinstance(group[name], int) or group[name] < 1:
                raise SettingError(name, group[name], "a whole number of at least 1")
        check_range("backstitch", group["backstitch"], 0)
        if group["backstitch"] and group["momentum"]:
            raise SettingError("backstitch", group["backstitch"], "0 unless momentum is 0")

    def _check_parameters(self, layout: Layout) -> None:
        if layout.sharding is not None:
            raise UserError("natural gradient needs each layer whole on every rank: use DDP, which shards nothing")
        for name in _WHOLE_MODEL:
            if any(group[name] != self.param_groups[0][name] for group in self.param_groups):
                raise UserError(f"{name} spans all parameter groups, so set it on the optimizer")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("rule") is not None:
            raise SettingError("rule", param_group["rule"], "left out under natural gradient, whose rule is SGD")
        super().add_param_group(param_group)
        if hasattr(self, "_preconditioners"):
            self._watch_model(self._saved_preconditioners())

    def _watch_model(self, saved: dict[str, Any] | None) -> None:
        """Find the layers and hook them, with the `saved` estimates or with none."""
        if hasattr(self, "_preconditioners"):
            self._preconditioners.remove_hooks()
        slots = self._layout.slots
        layers = find_layers(self._model, {id(slot.param): self.param_groups[slot.group] for slot in slots})
        self._preconditioners = ModelPreconditioners(layers, slots[0].param.device)
        if saved is not None:
            self._preconditioners.load_state_dict(saved, self._numbers())

    def _numbers(self) -> dict[int, int]:
        return {id(slot.param): slot.number for slot in self._layout.slots}

    def _saved_preconditioners(self) -> dict[str, Any]:
        return self._preconditioners.state_dict(self._numbers())

    def describe_layers(self) -> list[str]:
        """Return lines that say which layers are preconditioned in which way, and which tensors take plain SGD."""
        layers = self._preconditioners.layers
        covered = {id(param) for layer in layers for param in (layer.weight, layer.bias)}
        names_by_treatment = {
            "preconditioned by their frames": [layer.name for layer in layers if layer.by_frames],
            "preconditioned by their gradient": [layer.name for layer in layers if not layer.by_frames],
            "tensors with plain SGD": [
                self.tensor_names[slot.number] for slot in self._layout.slots if id(slot.param) not in covered
            ],
        }
        lines = ["Natural gradient:"]
        for treatment, names in names_by_treatment.items():
            lines.append(f"  {len(names)} {treatment}{': ' + some(names, 40) if names else ''}")
        return lines

    @contextmanager
    def real_rows(self, mask: Tensor) -> Iterator[None]:
        """Say which frames are real in the forward passes inside the context, whatever their derivatives.

        The mask, such as (B, T), applies to each layer whose output has that shape apart from its channels. Contexts
        may be nested, one for each frame rate. The mask changes the estimates, and never the gradient.
        """
        recording = self._preconditioners.recording
        outer = recording.masks
        if not outer:
            recording.frame_shapes.clear()
        recording.masks = (*outer, to_device(mask, self._layout.slots[0].param.device) != 0)
        try:
            yield
        finally:
            recording.masks = outer
        if recording.frame_shapes and mask.shape not in recording.frame_shapes:
            warnings.warn(
                "the mask of real_rows fits no layer, so it has no effect. Give it the shape of a layer's output "
                f"without its channels, such as {min(recording.frame_shapes)}.",
                stacklevel=3,
            )

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._preconditioners.clear()

    @property
    def backstitches_next(self) -> bool:
        """Whether the coming step is a backstitch step, which calls its closure twice."""
        group = self.param_groups[0]
        return bool(group["backstitch"]) and self._steps % group["backstitch_interval"] == 0

    @uncompiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a step. With backstitch, `closure` must run the batch forward and backward, and return its loss."""
        if self.backstitches_next:
            loss = self._backstitch(closure)
        else:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._take_pass(_Pass())
            self._apply_constraints()
        self._steps += 1
        return loss

    def _backstitch(self, closure: Callable[[], Any] | None) -> Any:
        """Take both passes with the same dropout masks, and return the first one's loss. They are skipped together."""
        if closure is None:
            raise UserError("backstitch computes the gradient twice: pass step() a closure that does so once")
        scale = self.param_groups[0]["backstitch"]
        weights = [slot.param for slot in self._layout.slots]
        device = weights[0].device
        before = [weight.clone() for weight in weights]
        skipped_before = self.skipped_steps.clone()
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            loss = closure()
        self._take_pass(_Pass(-scale))
        self._apply_constraints()
        uphill = self.report
        self.zero_grad()
        with torch.enable_grad():
            closure()
        self._take_pass(_Pass(1 + scale), must_skip=uphill.skipped)
        skipped = self.report.skipped
        for weight, old in zip(weights, before, strict=True):
            weight.copy_(torch.where(skipped, old, weight))
        self.report.constraint_change.copy_(uphill.constraint_change.masked_fill(skipped, 0))
        self.skipped_steps.copy_(skipped_before.to(device) + skipped)
        return loss

    def _take_pass(self, this_pass: _Pass, must_skip: Tensor | None = None) -> None:
        """Precondition the gradients, hand them to SGD's kernels, and update the estimates."""
        self._pass = this_pass
        step = self._describe_step()
        self._check_parameters(step.layout)  # the model may have been sharded since
        if not step.active:
            self._take(step)
            return
        self._preconditioners.follow_model(step.device)
        derivative_factor: Tensor | float = 1 / self.loss_scale
        if step.grad_scale is not None:
            derivative_factor = derivative_factor / step.grad_scale.reshape(()).double()
        self._preconditioners.complete_sums(derivative_factor, self.process_group)
        gradient = clipped(step, self.param_groups)
        if must_skip is not None:
            gradient.factor.masked_fill_(must_skip, torch.nan)
        # The changes of 16-bit weights are float32, and the kernels would read them in the weights' dtype.
        dtypes = {dtype if dtype is torch.float32 else None for dtype in step.dtypes}
        with torch.autocast(step.device.type, enabled=False):
            self._take(replace(step, gradients=self._changes(step, gradient), grad_scale=None, dtypes=dtypes))
            gradient.enter_into(self.report)
            self._preconditioners.finish_pass(self.report.skipped, frozen=this_pass.goes_back)

    def _changes(self, step: Step, gradient: Clipped) -> list[Tensor]:
        """Return each active tensor's preconditioned gradient times its learning rate, laid out like the tensor."""
        by_id = {id(slot.param): own for slot, own in zip(step.active, gradient.gradients, strict=True)}
        preconditioned = self._preconditioners.precondition(by_id, gradient.factor)
        changes = []
        for slot, own in zip(step.active, gradient.gradients, strict=True):
            change = preconditioned.get(id(slot.param))
            if change is None:
                change = own * gradient.factor.to(own.dtype)
            if not slot.param.is_contiguous():
                change = torch.empty_like(slot.param, dtype=change.dtype).copy_(change)
            changes.append(change)
        learning_rates = [float(group["lr"]) * self._pass.stride for group in self.param_groups]
        torch._foreach_mul_(changes, [learning_rates[slot.group] for slot in step.active])
        return changes

    def _decay(self, group: dict[str, Any]) -> float:
        return 0.0 if self._pass.goes_back else float(group["lr"]) * super()._decay(group)

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        # Kaldi's momentum buffer holds changes, so the learning rate is in the gradients that the kernels get.
        reach = abs(self._pass.stride)
        settings = super()._describe(group)
        return settings._replace(
            lr=1 - group["momentum"],
            max_grad_value=math.inf,
            max_grad_norm=math.inf,
            max_change_per_layer=reach * settings.max_change_per_layer,
            max_change=reach * settings.max_change,
        )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "natural_gradient": {**self._saved_preconditioners(), "steps": self._steps}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class."""
        if "natural_gradient" not in state_dict:
            raise UserError("this state has no preconditioners: it must be one that NaturalGradientSgd has saved")
        self._preconditioners.load_state_dict(state_dict["natural_gradient"], self._numbers())
        super().load_state_dict(state_dict)
        self._steps = state_dict["natural_gradient"]["steps"]

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_model", "_steps", "loss_scale", "sequences")}
        return {**super().__getstate__(), **own, "_estimates": self._saved_preconditioners()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        estimates = state.pop("_estimates", None)  # torch's load_state_dict calls this too, without them
        super().__setstate__(state)
        if estimates is not None:
            self._watch_model(estimates)
