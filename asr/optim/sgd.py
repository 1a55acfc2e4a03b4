"""SGD with Kaldi's max-change."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr.errors import SettingError, UserError, check_range
from asr.ops.update import tables
from asr.optim._rule import Alike
from asr.optim.pipeline import Pipeline


class SgdMaxChange(Pipeline):
    """torch's SGD, with each layer's step **capped at 0.75 and then the whole model's at 1.5** by default.

    Args:
        params: The parameters, named parameters or parameter groups, as for any torch optimizer.
        lr: The learning rate. In a recipe, this is the schedule's peak.
        momentum: The factor by which the momentum buffer is multiplied at each step.
        dampening: The gradient is multiplied by 1 minus this as it enters the buffer, except at the first step.
        nesterov: Whether Nesterov's momentum is used. It needs momentum and no dampening.
        weight_decay: This times the weights is added to the clipped gradient.
        cap_momentum: Whether the per-layer cap shrinks the momentum buffer too, as in Kaldi's PR 4032. As there,
            Nesterov's buffer is never shrunk.
        l2: Kaldi's `l2-regularize`. It adds 2 × l2 × the batch's number of sequences to `weight_decay`, so it keeps its
            weight beside a summed loss at any batch size. In a recipe, it is divided as the loss is.
        max_change_per_layer: Each layer's step, learning rate included, is scaled down so that its norm is at most
            this. `inf` turns this off.
        max_change: After the per-layer caps, the whole model's step is scaled down so that its norm is at most this.
            `inf` turns this off.
        **bounds: The other bounds of `Pipeline`.

    Attributes:
        sequences: The number of sequences in the step's whole batch, divided by whatever the summed loss is divided by.
            With `l2`, set it before each step.
    """

    sequences: float | None = None
    _moments = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        cap_momentum: bool = False,
        *,
        l2: float = 0.0,
        max_change_per_layer: float = 0.75,
        max_change: float = 1.5,
        **bounds: Any,
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, nesterov=nesterov, weight_decay=weight_decay)
        caps: dict[str, Any] = dict(max_change_per_layer=max_change_per_layer, max_change=max_change)
        super().__init__(params, dict(defaults, cap_momentum=cap_momentum, l2=l2), **caps, **bounds)

    def check(self, group: dict[str, Any]) -> None:
        super().check(group)
        check_range("momentum", group["momentum"], 0, 1, below=True)
        check_range("dampening", group["dampening"], 0, 1)
        check_range("weight_decay", group["weight_decay"], 0)
        check_range("l2", group["l2"], 0)
        if group["l2"] and group.get("rule"):  # only the optimizer itself is told the number of sequences
            raise SettingError("l2", group["l2"], "0 in a group with a rule of its own; use weight_decay there")
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise SettingError("nesterov", True, "false unless momentum is above 0 and dampening is 0")
        if group.get("maximize"):
            raise SettingError("maximize", True, "false; negate the loss instead")

    def init(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return {"momentum_buffer": torch.zeros_like(weight)}

    def _decay(self, group: dict[str, Any]) -> float:
        """Return the factor by which the weights are added to the gradient."""
        if not group["l2"]:
            return group["weight_decay"]
        if self.sequences is None:
            raise UserError("l2 counts the batch's sequences: set optimizer.sequences before each step")
        return group["weight_decay"] + 2 * group["l2"] * self.sequences

    def _many_directions(self, alike: Alike, finite: Tensor) -> list[Tensor]:
        group, weights, gradients, states = alike.group, alike.weights, alike.gradients, alike.states
        momentum = group["momentum"]
        one = weights[0].new_ones(())  # makes tensors of the factors, so that `finite` chooses them on the device
        decay = self._decay(group)
        if decay:
            torch._foreach_add_(gradients, torch._foreach_mul(weights, (decay * one).where(finite, 0)))
        if not momentum:
            return gradients
        if group["dampening"]:  # as in torch, it spares a tensor's first step
            steps = torch.stack([state["step"] for state in states])
            torch._foreach_mul_(gradients, one.where(steps == 1, 1 - group["dampening"]).unbind())
        buffers = [state["momentum_buffer"] for state in states]
        torch._foreach_mul_(buffers, (momentum * one).where(finite, 1))
        torch._foreach_add_(buffers, gradients)
        if not group["nesterov"]:
            return buffers
        torch._foreach_add_(gradients, buffers, alpha=momentum)
        return gradients

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        return super()._describe(
            group,
            saturation=1e35,
            beta1=group["momentum"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            gradient_decay=self._decay(group),
            shrink_momentum=bool(group["cap_momentum"] and group["momentum"] and not group["nesterov"]),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for settings in self.defaults, *self.param_groups:
            settings.setdefault("l2", 0.0)  # a pickle from before this setting lacks it
