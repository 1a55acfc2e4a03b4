"""Adam and LAMB, which share their moments."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr.errors import SettingError, UserError, check_choice, check_range
from asr.ops.update import tables
from asr.optim._rule import Alike, Rule
from asr.optim.pipeline import Pipeline


def check_betas(group: dict[str, Any]) -> None:
    """Raise a ValueError unless the group's `betas` can be the decays of two running means."""
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise SettingError("betas", group["betas"], "two numbers, each at least 0 and below 1")


def check_adam_settings(group: dict[str, Any]) -> None:
    """Raise a ValueError if a setting that `AdamRule` reads is out of range."""
    check_betas(group)
    check_range("eps", group["eps"], 0, above=True)
    check_range("weight_decay", group["weight_decay"], 0)


class AdamRule(Rule):
    """The running means of the gradient and of its square, and the direction that Adam makes of them."""

    _moments = ("exp_avg", "exp_avg_sq")

    def check(self, group: dict[str, Any]) -> None:
        super().check(group)
        check_adam_settings(group)

    def _weight_decay_mode(self, group: dict[str, Any]) -> str:
        return "decoupled"

    def init(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}

    def _many_directions(self, alike: Alike, finite: Tensor) -> list[Tensor]:
        group, weights, gradients, states = alike.group, alike.weights, alike.gradients, alike.states
        beta1, beta2 = group["betas"]
        decay = group["weight_decay"]
        mode = self._weight_decay_mode(group)
        one = weights[0].new_ones(())  # makes tensors of the factors, so that `finite` chooses them on the device
        if decay and mode == "l2":
            torch._foreach_add_(gradients, torch._foreach_mul(weights, (decay * one).where(finite, 0)))
        means = [state["exp_avg"] for state in states]
        torch._foreach_mul_(means, (beta1 * one).where(finite, 1))
        torch._foreach_add_(means, gradients, alpha=1 - beta1)
        squares = [state["exp_avg_sq"] for state in states]
        torch._foreach_mul_(squares, (beta2 * one).where(finite, 1))
        torch._foreach_addcmul_(squares, gradients, gradients, value=1 - beta2)

        denominators = torch._foreach_sqrt(squares)
        if not group["bias_correction"]:
            torch._foreach_add_(denominators, group["eps"])
        else:
            steps = torch.stack([state["step"] for state in states]).double().clamp(min=1)
            first_correction = 1 - beta1**steps
            scales = first_correction / (1 - beta2**steps).sqrt()
            offsets = group["eps"] * (scales if mode == "after_update" else first_correction)
            for denominator, scale, offset in zip(denominators, scales.to(one), offsets.to(one), strict=True):
                torch.addcmul(offset, denominator, scale, out=denominator)
        directions = list(torch._foreach_div(means, denominators))
        if decay and mode == "after_update":
            torch._foreach_mul_(directions, 1 - group["lr"] * decay)
        if decay and mode != "l2":
            torch._foreach_add_(directions, weights, alpha=decay)
        return directions

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        beta1, beta2 = group["betas"]
        return super()._describe(
            group,
            saturation=1e19,
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"],
            bias_correction=group["bias_correction"],
            **rule,
        )

    def _adopt(self, saved_group: dict[str, Any]) -> dict[str, Any]:
        if saved_group.get("amsgrad") or saved_group.get("maximize"):
            raise UserError("a state with amsgrad or maximize cannot be continued here: use Wrapped(torch.optim.AdamW)")
        return saved_group


class Adam(AdamRule, Pipeline):
    """Adam, by default with AdamW's weight decay. All bounds are off by default.

    Args:
        params: The parameters, named parameters or parameter groups, as for any torch optimizer.
        lr: The learning rate. In a recipe, this is the schedule's peak.
        betas: The decay of the running means of the gradient and of its square.
        eps: This is added to the root of the mean square, so that it can be divided by.
        weight_decay: The strength of weight decay.
        bias_correction: Whether both running means are corrected for having started at 0.
        weight_decay_mode: How weight decay is applied. `decoupled` is torch's AdamW and ONNX Runtime's mode 0. `l2` is
            torch's Adam, which adds it to the gradient. `after_update` is ONNX Runtime's mode 1, which decays the
            updated weights, and also adds `eps` before the bias correction.
        **bounds: The bounds of `Pipeline`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        weight_decay_mode: str = "decoupled",
        **bounds: Any,
    ) -> None:
        shared = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bias_correction=bias_correction)
        super().__init__(params, dict(shared, weight_decay_mode=weight_decay_mode), **bounds)

    def check(self, group: dict[str, Any]) -> None:
        super().check(group)
        check_choice("weight_decay_mode", group["weight_decay_mode"], "decoupled", "after_update", "l2")

    def _weight_decay_mode(self, group: dict[str, Any]) -> str:
        return str(group["weight_decay_mode"])

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        mode = group["weight_decay_mode"]
        decay_column = "gradient_decay" if mode == "l2" else "direction_decay"
        rule[decay_column] = group["weight_decay"]
        return super()._describe(group, after_update=mode == "after_update", **rule)

    def _adopt(self, saved_group: dict[str, Any]) -> dict[str, Any]:
        group = dict(super()._adopt(saved_group))
        if "decoupled_weight_decay" in group:  # saved by torch's Adam or AdamW
            is_decoupled = group.pop("decoupled_weight_decay")
            group["weight_decay_mode"] = "decoupled" if is_decoupled else "l2"
            group["bias_correction"] = True
        return group


class Lamb(AdamRule, Pipeline):
    """LAMB: Adam's direction, scaled for each tensor by a trust ratio. By default it **clips the gradient at 1**.

    The trust ratio is the norm of the tensor's weights divided by the norm of its direction. Where either norm is 0,
    the ratio is 1, whatever its bounds.

    Args:
        params: The parameters, named parameters or parameter groups, as for any torch optimizer.
        lr: The learning rate. In a recipe, this is the schedule's peak.
        betas: The decay of the running means of the gradient and of its square.
        eps: This is added to the root of the mean square, so that it can be divided by.
        weight_decay: This times the weights is added to the direction, before the trust ratio is computed.
        bias_correction: Whether both running means are corrected for having started at 0.
        ratio_min: The trust ratio is raised to at least this.
        ratio_max: The trust ratio is lowered to at most this. `inf` turns this off.
        trust_without_decay: Whether groups without weight decay get a trust ratio too, as in ONNX Runtime. If false,
            they get none, as in apex.
        max_grad_norm: The gradient is scaled down so that its norm over all groups is at most this. The default is
            apex's. `inf` turns this off.
        **bounds: The other bounds of `Pipeline`.
    """

    _has_trust_ratios = True

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
        ratio_min: float = 0.0,
        ratio_max: float = math.inf,
        trust_without_decay: bool = False,
        *,
        max_grad_norm: float = 1.0,
        **bounds: Any,
    ) -> None:
        shared = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, bias_correction=bias_correction)
        trust = dict(ratio_min=ratio_min, ratio_max=ratio_max, trust_without_decay=trust_without_decay)
        super().__init__(params, shared | trust, max_grad_norm=max_grad_norm, **bounds)

    def check(self, group: dict[str, Any]) -> None:
        super().check(group)
        if not group["ratio_max"] > 0:
            raise SettingError("ratio_max", group["ratio_max"], "above 0; inf turns it off")
        if not (group["ratio_min"] <= group["ratio_max"] and group["ratio_min"] < math.inf):
            raise SettingError("ratio_min", group["ratio_min"], "below infinity and at most ratio_max")

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        return super()._describe(
            group,
            direction_decay=group["weight_decay"],
            trust=group["weight_decay"] != 0 or group["trust_without_decay"],
            ratio_min=group["ratio_min"],
            ratio_max=group["ratio_max"],
        )
