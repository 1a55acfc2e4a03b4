"""Decides which body computes each op: our fused kernels, or stock torch.

Every op has a `stock` module in plain torch that runs on any device. Its fused bodies are `gpu`, in Triton, and `cpu`,
in numba. A body that fails raises an error; nothing changes body in the middle of a computation.
"""

import functools
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import torch

from asr.errors import UserError, check_choice
from asr.progress import warn

AUTO = "auto"
FUSED = "fused"
TORCH = "torch"
CHOICES = (AUTO, FUSED, TORCH)
OPS = (
    "joint_rnnt",
    "joint_tdt",
    "lfmmi_numerator",
    "lfmmi_denominator",
    "lstm",
    "ctc",
    "norm_block",
    "resample",
    "edit_distance",
    "optimizer",
)

FUSED_MODULES = {"cpu": "cpu", "cuda": "gpu"}  # by the device's type
_STOCK_ON_CPU = ("lstm", "ctc")  # torch's own CPU kernels for these leave nothing to gain
_OLDEST_CAPABILITY = (8, 0)  # that Triton supports


class Call(NamedTuple):
    """One call of an op, described by enough sizes to make random inputs like its own."""

    op: str
    sizes: dict[str, Any]


_choices: ContextVar[Mapping[str, str]] = ContextVar("kernel choices", default=MappingProxyType({}))
_recorded_calls: ContextVar[list[Call] | None] = ContextVar("recorded calls", default=None)


@contextmanager
def use_kernels(default: str | None = None, **by_op: str) -> Iterator[None]:
    """Choose "fused", "torch" or "auto" for the ops that this thread calls inside the context.

    `default` applies to every op, and a keyword such as `lstm="torch"` to one. Other ops keep their choice. Here "auto"
    runs no trial: it means the fused kernels wherever they can start, and otherwise stock torch, with a warning.
    """
    chosen = dict.fromkeys(OPS, default) | by_op if default else by_op
    for op, choice in chosen.items():
        check_choice("op", op, *OPS)
        check_choice(f"kernels.{op}", choice, *CHOICES)
    token = _choices.set({**_choices.get(), **chosen})
    try:
        yield
    finally:
        _choices.reset(token)


def current_choices() -> dict[str, str]:
    """Return this thread's choice for each op, to hand to `use_kernels` in another thread."""
    return {op: _choices.get().get(op, AUTO) for op in OPS}


@contextmanager
def recording_calls() -> Iterator[list[Call]]:
    """Collect the sizes of every op that is called inside the context."""
    calls: list[Call] = []
    token = _recorded_calls.set(calls)
    try:
        yield calls
    finally:
        _recorded_calls.reset(token)


def body_name(op: str, device: torch.device) -> str:
    """Return "cpu", "gpu" or "stock": the kind of body that computes `op` on `device` under the current choices."""
    choice = _choices.get().get(op, AUTO)
    if choice == TORCH:
        return "stock"
    if device.type not in FUSED_MODULES:
        raise UserError(f"there are no fused kernels for the device '{device}': use cpu or cuda")
    if choice == AUTO and device.type == "cuda" and not _triton_works(device):
        return "stock"
    name = FUSED_MODULES[device.type]
    return "stock" if name == "cpu" and op in _STOCK_ON_CPU else name


def body(op: str, package: str, device: torch.device, **sizes: Any) -> ModuleType:
    """Return the module of `package` that computes `op` on `device`. `sizes` describe the call to `recording_calls`."""
    calls = _recorded_calls.get()
    if calls is not None:
        calls.append(Call(op, sizes))
    return importlib.import_module(f"{package}.{body_name(op, device)}")


def known_obstacle(device: torch.device) -> str | None:
    """Say why the Triton kernels cannot run on this GPU, as far as that is known without launching one."""
    if torch.version.hip:
        return "the fused kernels are written for NVIDIA cards, and this torch is built for ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _OLDEST_CAPABILITY:
        return f"Triton needs sm_80 or later, and {torch.cuda.get_device_name(device)} is sm_{major}{minor}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None


def launch_obstacle(device: torch.device) -> str | None:
    """Launch a trivial Triton kernel on this GPU, and say what went wrong if that fails."""
    try:
        torch.zeros(1, device=device)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        return (
            f"a second process cannot use the GPU for a trial ({cause}). If the card is in exclusive-process mode, "
            "test it with `asr doctor --report DIR`, and then set kernels=fused"
        )
    try:
        importlib.import_module("asr.ops._first_launch").launch(device)
    except Exception as error:  # compilers, drivers and Triton's own code raise errors of every class
        cause = " ".join(str(error).split())[:200]
        return (
            f"Triton cannot launch a kernel ({type(error).__name__}: {cause}). It needs a C compiler and Python's "
            "headers, such as Debian's gcc and python3-dev"
        )
    return None


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Say why the Triton kernels cannot run on this GPU in this process, or return None if they can."""
    return known_obstacle(device) or launch_obstacle(device)


@functools.cache  # so that the warning comes once
def _triton_works(device: torch.device) -> bool:
    if obstacle(device):
        warn(f"stock torch computes every op on {device}, since {obstacle(device)}")
    return obstacle(device) is None
