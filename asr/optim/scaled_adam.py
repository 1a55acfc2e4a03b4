"""ScaledAdam, the optimizer of icefall's Zipformer."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr.errors import SettingError, check_range
from asr.ops.transfer import to_device
from asr.ops.update import tables
from asr.optim import _limits
from asr.optim._median_clipping import MedianClipping
from asr.optim._rule import Alike
from asr.optim._scales import SCALE_STATE, update_scales
from asr.optim._step import Step
from asr.optim.adam import check_betas
from asr.optim.pipeline import Pipeline


class ScaledAdam(Pipeline):
    """icefall's ScaledAdam. By default it **clips the gradient at twice the median of its recent norms**.

    Each tensor's step is proportional to the root mean square (RMS) of its weights, and that scale is learned too. The
    momentum averages finished steps, so the learning rate is already part of the `direction`. There is no weight decay.

    Args:
        params: The parameters, named parameters or parameter groups, as for any torch optimizer.
        lr: The learning rate, relative to each tensor's RMS. In a recipe, this is the schedule's peak.
        clipping_scale: The gradient is scaled down so that its norm is at most this times the median of recent norms.
            In these norms, each tensor is weighted by its RMS. `inf` turns this off.
        betas: The decay of the running means of the step and of the gradient's square.
        scalar_lr_scale: A factor on the learning rate, for each tensor's scale and for tensors of one element.
        eps: This is added to the root of the mean square, so that it can be divided by.
        param_min_rms: A tensor with a lower RMS steps as if it had this one, and its scale is not updated.
        param_max_rms: The update of a tensor's scale never takes its RMS above this.
        scalar_max: A tensor of one element stays within ± this.
        size_update_period: The number of steps between two updates of a tensor's RMS and scale.
        clipping_update_period: The number of steps between two updates of the median, which is taken over those steps.
        **bounds: The bounds of `Pipeline`.
    """

    _moments = ("exp_avg", "exp_avg_sq")
    _engines: ClassVar[dict[str, str]] = {"cpu": "asr.optim._fused_scaled_adam"}
    _whole_model = (*Pipeline._whole_model, "clipping_scale", "clipping_update_period")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.03,
        clipping_scale: float | None = 2.0,
        betas: tuple[float, float] = (0.9, 0.98),
        scalar_lr_scale: float = 0.1,
        eps: float = 1e-8,
        param_min_rms: float = 1e-5,
        param_max_rms: float = 3.0,
        scalar_max: float = 10.0,
        size_update_period: int = 4,
        clipping_update_period: int = 100,
        **bounds: Any,
    ) -> None:
        adam = dict(lr=lr, betas=betas, eps=eps, scalar_lr_scale=scalar_lr_scale, scalar_max=scalar_max)
        scale = dict(param_min_rms=param_min_rms, param_max_rms=param_max_rms, size_update_period=size_update_period)
        clipping_scale = math.inf if clipping_scale is None else clipping_scale  # icefall turns it off by None
        clipping = dict(clipping_scale=clipping_scale, clipping_update_period=clipping_update_period)
        self._median_clipping = MedianClipping()
        super().__init__(params, {**adam, **scale, **clipping}, **bounds)

    def check(self, group: dict[str, Any]) -> None:
        super().check(group)
        check_betas(group)
        check_range("scalar_lr_scale", group["scalar_lr_scale"], 0)
        for name in "eps", "param_min_rms":
            check_range(name, group[name], 0, above=True)
        for name in {"clipping_scale", "scalar_max"} & group.keys():  # as one group's rule, it does not clip
            if not group[name] > 0:
                raise SettingError(name, group[name], "above 0; inf turns it off")
        if not group["param_max_rms"] >= group["param_min_rms"]:
            raise SettingError("param_max_rms", group["param_max_rms"], "at least param_min_rms; inf turns it off")
        for name in {"size_update_period", "clipping_update_period"} & group.keys():
            if not isinstance(group[name], int) or not 1 <= group[name] <= 10**6:
                raise SettingError(name, group[name], "a whole number from 1 to 1000000")

    def init(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        return moments | {name: weight.new_zeros(()) for name in SCALE_STATE}

    def _clip(self, step: Step, gradient_sums: Tensor) -> _limits.Clip:
        clip = super()._clip(step, gradient_sums)
        settings = self.param_groups[0]
        if settings["clipping_scale"] == math.inf or not step.active:
            return clip
        zero = gradient_sums.new_zeros((), dtype=torch.float32)  # a tensor with another rule is left out of the norm
        rms = torch.stack([state.get("param_rms", zero) for state in step.states]).double()
        scalar_weights = torch.full((len(step.active),), math.nan, dtype=torch.float64)
        for row, (slot, state) in enumerate(zip(step.active, step.states, strict=True)):
            if "param_rms" in state and step.layout.slots[slot.number].param.numel() == 1:
                scalar_weights[row] = self.param_groups[slot.group]["scalar_lr_scale"]
        scalar_weights = to_device(scalar_weights, step.device)
        weights = torch.where(scalar_weights.isnan(), rms, scalar_weights)
        norm = (weights.square() * gradient_sums[:, 0]).sum().sqrt() * clip.factor
        period = settings["clipping_update_period"]
        factor = self._median_clipping.factor(norm, clip.finite, settings["clipping_scale"], period)
        return clip._replace(factor=clip.factor * factor)

    def _many_directions(self, alike: Alike, finite: Tensor) -> list[Tensor]:
        group, weights, gradients, states = alike.group, alike.weights, alike.gradients, alike.states
        beta1, beta2 = group["betas"]
        one = weights[0].new_ones(())  # makes tensors of the factors, so that `finite` chooses them on the device
        weight_squares = torch.stack(torch._foreach_norm(weights, 2, torch.float64)).square()
        products = torch.stack([(weight * gradient).sum() for weight, gradient in zip(weights, gradients, strict=True)])
        sums = alike.over_ranks(torch.stack([weight_squares, products.double()], 1))
        sizes = [param.numel() for param in alike.params]
        factors = update_scales(group, states, sizes, sums, finite)

        squares = [state["exp_avg_sq"] for state in states]
        torch._foreach_mul_(squares, (beta2 * one).where(finite, 1))
        torch._foreach_addcmul_(squares, gradients, gradients, value=1 - beta2)
        means = [state["exp_avg"] for state in states]
        torch._foreach_mul_(means, (beta1 * one).where(finite, 1))
        eps = group["eps"] * one
        for weight, gradient, square, mean, (gain, correction, shrink) in zip(
            weights, gradients, squares, means, torch.stack(factors, 1).to(one), strict=True
        ):
            gradient.div_(torch.addcmul(eps, square.sqrt(), correction))
            mean.addcmul_(gradient, gain, value=1 - beta1)
            mean.addcmul_(weight, shrink, value=1 - beta1)

        largest = group["scalar_max"]
        return [
            mean.clamp(weight - largest, weight + largest) if size == 1 else mean
            for mean, weight, size in zip(means, weights, sizes, strict=True)
        ]

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        beta1, beta2 = group["betas"]
        described = super()._describe(group, saturation=1e19, beta1=beta1, beta2=beta2, eps=group["eps"])
        return described._replace(lr=1.0)  # the momentum already includes the learning rate

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "median_clipping": self._median_clipping.state_dict()}

    def _load_whole_model_state(self, saved: dict[str, Any]) -> None:
        super()._load_whole_model_state(saved)
        self._median_clipping = MedianClipping()
        if "median_clipping" in saved:
            self._median_clipping.load_state_dict(saved["median_clipping"], self.skipped_steps.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_median_clipping": self._median_clipping}
