"""The sequence losses as k2 computes them.

The modules beside this one import only torch, numpy and k2, and parse on Python 3.9: that is where PyPI's k2 runs.
"""

import importlib
from types import ModuleType

import torch

from asr.errors import UserError

_CURE = (
    "Install the build for your torch from https://k2-fsa.github.io/k2/installation/ (PyPI's is too old to import), "
    "or use backend=native, which needs nothing."
)


def require() -> ModuleType:
    """Import k2, or raise a `UserError` that says how to get it."""
    try:
        return importlib.import_module("k2")
    except (ImportError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"backend=k2 needs k2, which does not import beside torch {torch.__version__} ({reason}). {_CURE}"
        ) from None


def check_device(device: torch.device) -> None:
    """Refuse a GPU if the installed k2 cannot use one."""
    if not require().with_cuda and device.type == "cuda":
        raise UserError(f"backend=k2 on a GPU needs a k2 that was built with CUDA. Use device=cpu. Or: {_CURE}")


def load(name: str) -> ModuleType:
    """Import one of the modules beside this one, after checking that k2 imports."""
    require()
    return importlib.import_module(f"{__name__}.{name}")
