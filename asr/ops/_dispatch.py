"""Choose an op's body by device. A body that fails raises: there is no fallback."""

import importlib
from types import ModuleType

import torch

from asr.errors import UserError


def body(package: str, device: torch.device) -> ModuleType:
    """The `cpu` or `gpu` module of `package`, imported on first use."""
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"there are no kernels for the device '{device}': use cpu or cuda")
    return importlib.import_module(f"{package}.{'cpu' if device.type == 'cpu' else 'gpu'}")
