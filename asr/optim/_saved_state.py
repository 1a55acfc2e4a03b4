"""Converts an optimizer's state between this rank's plain tensors and the DTensors of a state dict."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from asr.parallel import shards


def params_by_key(saved: dict[str, Any], groups: Sequence[dict[str, Any]]) -> list[tuple[Any, Tensor]]:
    """Pair the key that each parameter has in a state dict with that parameter."""
    pairs: list[tuple[Any, Tensor]] = []
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        pairs += zip(saved_group["params"], group["params"], strict=True)
    return pairs


def distributed_like(value: Any, param: Tensor) -> Any:
    """Turn this rank's per-element state into a DTensor like `param`. Any other state stays as it is."""
    by_element = isinstance(value, Tensor) and value.shape == shards.local(param).shape
    return shards.from_part(value, param) if by_element else value


def local_part(value: Any, param: Tensor) -> Any:
    """Return this rank's part of saved per-element state. Any other state stays as it is."""
    if shards.is_distributed(value):
        return shards.local(shards.placed_like(value, param))
    return shards.own_part(value, param) if isinstance(value, Tensor) and value.shape == param.shape else value
