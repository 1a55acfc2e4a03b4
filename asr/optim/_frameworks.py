"""What torch.compile, GradScaler and Lightning must be told about the optimizers."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIGHTNING_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")


def uncompiled(function: _Function) -> _Function:
    """Keep torch.compile out of a function and all that it calls. A step has its own kernels, which cannot be traced.

    torch's own optimizers use this decorator. `torch.compiler.disable` would import the compiler with this module.
    """
    return cast(_Function, torch._disable_dynamo(function))


class UnscalesIfAsked:
    """The attribute `_step_supports_amp_scaling` of an optimizer that takes gradients both scaled and unscaled.

    torch and Lightning read two meanings into this one attribute. To GradScaler it says that the step can unscale and
    skip by itself, which spares a wait for the GPU and puts an overflow into the report. To Lightning it says that the
    gradients must stay scaled, so it refuses to clip them, even in bf16. Only the first is true here.
    """

    def __get__(self, optimizer: object, owner: type | None = None) -> bool:
        asking_module: str = sys._getframe(1).f_globals.get("__name__", "")
        return asking_module.partition(".")[0] not in _LIGHTNING_PACKAGES
