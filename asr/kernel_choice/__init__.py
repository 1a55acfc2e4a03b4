"""Chooses between our fused kernels and stock torch, for each op of a run."""

from collections.abc import Mapping
from typing import Any

import torch

from asr.kernel_choice.settings import KernelSettings

__all__ = ["KernelSettings", "choices_without_trial"]


def choices_without_trial(
    settings: KernelSettings, device: torch.device, run_info: Mapping[str, Any]
) -> dict[str, str]:
    """Return the choice for each op outside training, to hand to `use_kernels`. `run_info` is the run's run.json."""
    return settings.by_op()
