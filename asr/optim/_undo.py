"""Lets a rule that knows nothing of skipped steps run before the host has learned whether the gradient is finite."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def is_at_hand(value: Tensor) -> bool:
    """Return whether reading the tensor costs no wait for a GPU."""
    return value.device.type == "cpu"


@contextmanager
def undone_unless(finite: Tensor, states: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Take back what the block does to these dicts, unless `finite` is true.

    A tensor on the device is chosen there, between its new values and a copy of the old ones. Any other change, such as
    to a Python number or of a new key, can be taken back only by the host, which then has to wait for `finite`.
    """
    if is_at_hand(finite) and finite:
        yield
        return
    originals = [dict(state) for state in states]
    snapshots = [{key: _copied(value) for key, value in state.items()} for state in states]
    yield
    if all(_differs_only_on(finite.device, state, snapshot) for state, snapshot in zip(states, snapshots, strict=True)):
        for state, original, snapshot in zip(states, originals, snapshots, strict=True):
            for key, value in state.items():
                if isinstance(value, Tensor) and value.device == finite.device:
                    # A tensor that the block has put there may share its memory with a weight.
                    out = value if value is original[key] else None
                    state[key] = torch.where(finite, value, snapshot[key], out=out)
    elif not finite:
        for state, original, snapshot in zip(states, originals, snapshots, strict=True):
            state.clear()
            for key, value in original.items():
                state[key] = value.copy_(snapshot[key]) if isinstance(value, Tensor) else snapshot[key]


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _differs_only_on(device: torch.device, state: dict[str, Any], snapshot: dict[str, Any]) -> bool:
    """Return whether nothing has changed but the values of tensors on `device`."""
    if state.keys() != snapshot.keys():
        return False
    for key, new in state.items():
        old = snapshot[key]
        if isinstance(new, Tensor) and isinstance(old, Tensor):
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                return False
            if new.device != device and not torch.equal(new, old):
                return False
        elif not (_is_plain(new) and _is_plain(old) and new == old):
            return False
    return True


def _is_plain(value: Any) -> bool:
    """Return whether `==` can tell if this value has changed."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
