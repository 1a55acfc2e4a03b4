"""The part of ScaledAdam that works on one number for each tensor: the RMS of its weights, and how that is learned."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr.ops.transfer import to_device

# One number for each tensor. The two sums cover the steps since its scale was last updated.
SCALE_STATE = ("param_rms", "scale_grad_sum", "scale_grad_square_sum", "scale_exp_avg_sq")
_LARGEST_SCALE_GRADIENT = 1e18  # whose square float32 still holds
_LARGEST_SCALE_STEP = 0.1


class Factors(NamedTuple):
    """For each tensor, the factors in its step before momentum: gain * g / (correction * √v + eps) + shrink * w."""

    gain: Tensor
    correction: Tensor
    shrink: Tensor


def update_scales(
    group: dict[str, Any], states: list[dict[str, Any]], sizes: list[int], sums: Tensor, finite: Tensor
) -> Factors:
    """Update what each tensor's state holds of its scale, and return the factors of its step.

    The states' `step` already counts this step. `sizes` are the whole tensors' numbers of elements. `sums` has a row
    for each whole tensor: the sum of its squared weights, and that of its weights times their clipped gradients.
    """
    lr, beta2, period = group["lr"], group["betas"][1], group["size_update_period"]
    size = to_device(torch.tensor(sizes), sums.device)
    is_scalar = size == 1
    steps = torch.stack([state["step"] for state in states]).double().clamp(min=1)
    held = [state[name] for name in SCALE_STATE for state in states]
    before = torch.stack(held).double().view(len(SCALE_STATE), -1)
    rms, total, square_total, mean_square = before

    ends_period = steps % period == 0
    rms = (sums[:, 0] / size.clamp(min=1)).sqrt().where(ends_period | (steps == 1), rms)
    scale_gradient = sums[:, 1].nan_to_num().clamp(-_LARGEST_SCALE_GRADIENT, _LARGEST_SCALE_GRADIENT)
    total = total + scale_gradient
    square_total = square_total + scale_gradient.square()

    updates_scale = ends_period & (steps > 1) & ~is_scalar & finite
    mean_square = mean_square.lerp(square_total / period, 1 - beta2**period).where(updates_scale, mean_square)
    square_correction = 1 - beta2**steps
    shrink = lr * group["scalar_lr_scale"] * square_correction.sqrt() * total / (mean_square.sqrt() + group["eps"])
    shrink = shrink.where(rms >= group["param_min_rms"], 0).clamp(-_LARGEST_SCALE_STEP, _LARGEST_SCALE_STEP)
    shrink = shrink.maximum(1 - group["param_max_rms"] / rms).where(updates_scale, 0)

    after = torch.stack([rms, total.where(~ends_period, 0), square_total.where(~ends_period, 0), mean_square])
    torch._foreach_copy_(held, after.where(finite, before).to(held[0]).flatten().unbind())
    gain = lr * rms.clamp(min=group["param_min_rms"]).where(~is_scalar, group["scalar_lr_scale"])
    return Factors(gain, square_correction.rsqrt().where(square_correction < 0.99, 1), shrink)
