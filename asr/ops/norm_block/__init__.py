"""Batch norm in training, over real frames only, fused with the ReLU before it and the dropout and bypass after it."""

import torch
from torch import Tensor

from asr.ops import kernels
from asr.ops.norm_block import stock
from asr.ops.norm_block.settings import NormSettings

__all__ = ["NormSettings", "norm_block"]


def norm_block(
    x: Tensor, mask: Tensor, gain: Tensor | None, bypass: Tensor | None,
    running_mean: Tensor, running_var: Tensor, settings: NormSettings,
) -> Tensor:  # fmt: skip
    """Return `mask * gain * normalised(relu(x)) + bypass_scale * bypass`, and update the running statistics.

    x and `bypass` are (B, T, C). `mask` (B, T, 1) is 1 on real frames and 0 on padding, and `gain` (B, 1, C) is Kaldi's
    dropout. The result has the dtype of the running statistics, which a batch that is not finite leaves alone.
    """
    if torch.compiler.is_compiling():  # the compiler fuses the stock body with what surrounds it
        return stock.run(x, mask, gain, bypass, running_mean, running_var, settings)
    batch, frames, width = x.shape
    sizes = dict(batch=batch, frames=frames, width=width, relu=settings.relu, bypass=bypass is not None)
    body = kernels.body("norm_block", __name__, x.device, **sizes)
    with torch.cuda.device_of(x):
        result: Tensor = body.run(x, mask, gain, bypass, running_mean, running_var, settings)
    return result
