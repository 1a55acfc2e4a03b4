"""Input checks that never wait for a GPU.

A bad value in a tensor on the CPU raises an error. A tensor on a GPU is clamped instead, so that no kernel reads out of
bounds, and comes back with a flag for each utterance that the op turns into a visible failure.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from asr.ops.transfer import to_device


class Checked(NamedTuple):
    """An input that is safe for a kernel to index with, and whether it had to be changed to be so."""

    values: Tensor  # int64, and within range
    valid: Tensor | None  # (B) whether each utterance was within range as given; None if the host has seen that all are


def _refuse_on_host(valid: Tensor, problem: str) -> None:
    if valid.is_cpu and not valid.all():
        raise ValueError(f"{problem}; see utterance {int(valid.int().argmin())} of the batch")


def refuse_bad_lengths(name: str, lengths: Tensor, batch: int, low: int, high: int) -> None:
    """Raise an error for lengths that the host can see to be wrong. Nothing runs on a GPU."""
    if lengths.shape != (batch,) or lengths.is_floating_point():
        raise ValueError(f"{name} must hold {batch} integers; got {lengths.dtype} {tuple(lengths.shape)}")
    if batch and high < low:
        raise ValueError(f"{name} must be at least {low}, but the input has room for {high}")
    if lengths.is_cpu:
        _refuse_on_host((lengths >= low) & (lengths <= high), f"{name} must lie between {low} and {high}")


def check_lengths(name: str, lengths: Tensor, batch: int, low: int, high: int) -> Checked:
    """Return the lengths between `low` and `high`, on the device that they are on."""
    refuse_bad_lengths(name, lengths, batch, low, high)
    if lengths.is_cpu:
        return Checked(lengths.long().contiguous(), None)
    clamped = lengths.long().clamp(low, high).contiguous()
    return Checked(clamped, clamped == lengths)


def refuse_bad_targets(targets: Tensor, labels: Tensor, classes: int, blank: int) -> None:
    """Raise an error for targets that the host can see to be wrong. Nothing runs on a GPU."""
    if targets.is_floating_point() or (targets.is_cpu and labels.is_cpu):
        check_targets(targets, labels, classes, blank)


def check_targets(targets: Tensor, labels: Tensor, classes: int, blank: int) -> Checked:
    """Return the targets (B, U), with blank in place of their padding and of any that is out of range."""
    if targets.is_floating_point():
        raise ValueError(f"targets must be integers; got {targets.dtype}")
    device = labels.device if targets.is_cpu else targets.device
    targets = to_device(targets, device).long()
    used = torch.arange(targets.shape[1], device=device) < to_device(labels, device)[:, None]
    in_range = (targets >= 0) & (targets < classes) & (targets != blank)
    valid = (in_range | ~used).all(1)
    _refuse_on_host(valid, f"targets must lie between 0 and {classes - 1} and differ from blank ({blank})")
    return Checked(targets.masked_fill(~(used & in_range), blank).contiguous(), None if valid.is_cpu else valid)


def nan_unless_valid(values: Tensor, *checked: Checked) -> Tensor:
    """Make an utterance's value and its gradient NaN where one of its inputs was out of range."""
    for each in checked:
        if each.valid is not None:
            values = values * torch.where(each.valid.to(values.device), 1.0, torch.nan).to(values.dtype)
    return values
