"""Choosing the device."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from asr.errors import UserError, check_choice

DEVICES = ("auto", "cpu", "cuda")


def choose_device(name: str) -> torch.device:
    check_choice("device", name, *DEVICES)
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(f"device=cuda, but torch {torch.__version__} sees no GPU. Use device=cpu, or see `asr doctor`.")
    if importlib.util.find_spec("triton") is None:
        raise UserError("the GPU kernels need Triton, which is not installed. Install triton, or use device=cpu.")
    return torch.device("cuda", torch.cuda.current_device())


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


@contextmanager
def full_precision() -> Iterator[None]:
    """Without TF32, which cuDNN uses for float32 convolutions by default."""
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        yield
