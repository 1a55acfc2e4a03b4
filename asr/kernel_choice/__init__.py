"""Chooses between our fused kernels and stock torch, for each op of a run.

`decisions` has the rule of `kernels=auto`, and `trial` the measurements behind it. This module has what needs no trial.
"""

from collections.abc import Mapping
from typing import Any

import torch

from asr.errors import UserError
from asr.kernel_choice.hardware import describe_hardware
from asr.kernel_choice.settings import KernelSettings
from asr.ops.kernels import AUTO, FUSED, TORCH, obstacle

__all__ = ["KernelSettings", "check_fused_can_run", "choices_without_trial"]


def check_fused_can_run(settings: KernelSettings, device: torch.device) -> None:
    """Refuse settings that demand a fused kernel on a GPU where Triton cannot run."""
    demanded = [op for op, choice in settings.by_op().items() if choice == FUSED]
    if demanded and device.type == "cuda" and obstacle(device):
        key = "kernels" if settings.default == FUSED else f"kernels.{demanded[0]}"
        raise UserError(f"{key}=fused cannot be used, since {obstacle(device)}. Use {key}=auto or {key}=torch.")


def choices_without_trial(
    settings: KernelSettings, device: torch.device, run_info: Mapping[str, Any]
) -> dict[str, str]:
    """Return the choice for each op outside training, to hand to `use_kernels`. `run_info` is the run's run.json.

    On a GPU, "auto" takes the fused kernels that training has proved on this very hardware, and otherwise stock torch.
    """
    check_fused_can_run(settings, device)
    asked = settings.by_op()
    if device.type != "cuda":
        return {op: FUSED if choice == AUTO else choice for op, choice in asked.items()}
    proved = run_info.get("kernels", {})
    if FUSED in proved.values() and (run_info["kernel_hardware"] != describe_hardware(device) or obstacle(device)):
        proved = {}
    return {op: proved.get(op, TORCH) if choice == AUTO else choice for op, choice in asked.items()}
