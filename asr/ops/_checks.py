"""Input checks that never wait for a GPU.

Tensors on the CPU are checked and refused. Tensors on a GPU are clamped, so that no kernel reads out
of bounds, and come back with a flag for each utterance that the op turns into a visible failure.
"""

import torch
from torch import Tensor

from asr.ops.transfer import to_device


def _refuse_on_host(ok: Tensor, problem: str) -> None:
    if ok.device.type == "cpu" and not ok.all():
        raise ValueError(f"{problem}; see utterance {int(ok.int().argmin())} of the batch")


def refuse_bad_lengths(name: str, lengths: Tensor, batch: int, low: int, high: int) -> None:
    """As far as the host can see, with no work on a GPU."""
    if lengths.shape != (batch,) or lengths.is_floating_point():
        raise ValueError(f"{name} must hold {batch} integers; got {lengths.dtype} {tuple(lengths.shape)}")
    if batch and high < low:
        raise ValueError(f"{name} must be at least {low}, but the input has room for {high}")
    if lengths.is_cpu:
        _refuse_on_host((lengths >= low) & (lengths <= high), f"{name} must lie between {low} and {high}")


def check_lengths(name: str, lengths: Tensor, batch: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    refuse_bad_lengths(name, lengths, batch, low, high)
    clamped = lengths.long().clamp(low, high).contiguous()
    return clamped, clamped == lengths


def refuse_bad_targets(targets: Tensor, labels: Tensor, classes: int, blank: int) -> None:
    """As far as the host can see, with no work on a GPU."""
    if targets.is_floating_point() or (targets.is_cpu and labels.is_cpu):
        valid_targets(targets, labels, classes, blank)


def valid_targets(targets: Tensor, labels: Tensor, classes: int, blank: int) -> tuple[Tensor, Tensor]:
    """Targets as int64 with whatever padded them replaced by blank."""
    if targets.is_floating_point():
        raise ValueError(f"targets must be integers; got {targets.dtype}")
    device = labels.device if targets.device.type == "cpu" else targets.device
    targets = to_device(targets, device).long()
    used = torch.arange(targets.shape[1], device=device) < to_device(labels, device)[:, None]
    good = (targets >= 0) & (targets < classes) & (targets != blank)
    ok = (good | ~used).all(1)
    _refuse_on_host(ok, f"targets must lie between 0 and {classes - 1} and differ from blank ({blank})")
    return targets.masked_fill(~(used & good), blank).contiguous(), ok
