"""The state that every stage of a run is given. Nothing outside the stages knows it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from asr.devices import choose_device
from asr.families import Family, family_of
from asr.parallel.ranks import Ranks, join
from asr.runs import RunFolder
from asr.settings import Settings


@dataclass(frozen=True)
class Context:
    """One process's view of a run.

    Attributes:
        settings: The run's settings.
        folder: The run's folder.
        cache_dir: The root of the cache that runs share.
        device: The device on which this process computes.
        ranks: The processes of the run, and this one's place among them.
        remembered: The results of the functions that are decorated with `once`.
    """

    settings: Settings
    folder: RunFolder
    cache_dir: Path
    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    remembered: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, settings: Settings) -> "Context":
        """Join the run's other processes, if torchrun has started any, and choose the device."""
        ranks = join(settings.parallel, settings.device)  # this comes first, since it picks this rank's GPU
        return cls(settings, RunFolder.of(settings), settings.cache_path, choose_device(settings.device), ranks)

    @cached_property
    def family(self) -> Family:
        return family_of(self.settings)


_Function = TypeVar("_Function", bound=Callable[..., Any])


def once(function: _Function) -> _Function:
    """Make a function of a context remember its result, for each context and each set of further arguments."""

    @wraps(function)
    def remembering(context: Context, *arguments: Any) -> Any:
        key = (function, *arguments)
        if key not in context.remembered:
            context.remembered[key] = function(context, *arguments)
        return context.remembered[key]

    return cast(_Function, remembering)
