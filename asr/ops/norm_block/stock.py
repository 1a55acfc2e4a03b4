"""The norm block in stock torch, which is also the reference for the fused kernels."""

import torch
from torch import Tensor

from asr.ops.norm_block.settings import NormSettings


def run(
    x: Tensor, mask: Tensor, gain: Tensor | None, bypass: Tensor | None,
    running_mean: Tensor, running_var: Tensor, settings: NormSettings,
) -> Tensor:  # fmt: skip
    x = (x.relu() if settings.relu else x).to(running_mean.dtype)
    with torch.autocast(x.device.type, enabled=False):
        frame_weights = (mask / mask.sum()).flatten().to(x.dtype)
        mean = frame_weights @ x.flatten(0, 1)
        centred = x - mean
        variance = frame_weights @ (centred * centred).flatten(0, 1)
    with torch.no_grad():
        finite = variance.isfinite()  # one bad batch must not leave the statistics NaN for good
        running_mean.lerp_(mean.where(finite, running_mean), settings.momentum)
        running_var.lerp_(variance.where(finite, running_var), settings.momentum)
    scale = (variance + settings.eps).rsqrt()
    normalised = centred * (scale if gain is None else scale * gain)
    if bypass is None:
        return normalised * mask
    return torch.addcmul(settings.bypass_scale * bypass, normalised, mask)
