"""Loads a checkpoint into a model without holding a second copy of the weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from asr.errors import some
from asr.runs.folder import RunFolder
from asr.runs.migrations import upgrade

_BYTES_AT_A_TIME = 2**27
_INITIALISERS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)  # those of torch's own layers


class SkippingInitialisation(TorchFunctionMode):
    """A context in which new layers draw no random weights, which takes seconds for a large model."""

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _INITIALISERS and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return func(*args, **kwargs)


def weights_in_parts(folder: RunFolder, checkpoint: Path, averaged: bool = True) -> Iterator[dict[str, Tensor]]:
    """Yield a checkpoint's weights in parts. A part takes memory only until its tensors are dropped."""
    kind = "average" if averaged else "model"
    state = folder.read_checkpoint(checkpoint, mapped=True)
    if "frozen" in state:
        frozen_file = checkpoint.resolve().with_name(state["frozen"])
        yield from _parts_of(frozen_file, kind, _split(folder.read_frozen(frozen_file)))
    yield from _parts_of(checkpoint, kind, _split(state[kind]))


def _parts_of(checkpoint: Path, kind: str, parts: list[list[str]]) -> Iterator[dict[str, Tensor]]:
    for names in parts:
        # Pages that were read count as the process's memory for as long as their mapping lives, so each has its own.
        state = upgrade("checkpoint", torch.load(checkpoint, "cpu", weights_only=True, mmap=True), checkpoint)
        yield {name: state[kind][name] for name in names}


def load_weights(model: nn.Module, folder: RunFolder, checkpoint: Path, averaged: bool = True) -> None:
    """Copy a checkpoint's weights into a model. Like `load_state_dict`, this raises `RuntimeError` unless they fit."""
    missing = set(model.state_dict())
    unexpected = []
    for part in weights_in_parts(folder, checkpoint, averaged):
        left_over = model.load_state_dict(part, strict=False)
        missing.intersection_update(left_over.missing_keys)
        unexpected += left_over.unexpected_keys
    if missing or unexpected:
        raise RuntimeError(f"only one of the model and {checkpoint} has {some([*sorted(missing), *unexpected])}")


def _split(weights: Mapping[str, Tensor]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    size = 0
    for name, tensor in weights.items():
        if size >= _BYTES_AT_A_TIME:
            parts.append([])
            size = 0
        parts[-1].append(name)
        size += getattr(tensor, "nbytes", 0)  # a module's extra state may be anything
    return parts
