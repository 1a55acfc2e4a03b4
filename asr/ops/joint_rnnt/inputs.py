"""Checks the inputs that the RNN-T loss and the TDT loss have in common, and hands them to a body."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from asr.errors import check_range
from asr.ops import kernels
from asr.ops._checks import refuse_bad_lengths, refuse_bad_targets
from asr.ops.joint_rnnt.topology import Topology
from asr.ops.transfer import to_device


def check_and_compute(
    op: str, enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    topology: Topology, dropout: float, seed: int | Tensor | None, **recorded: Any,
) -> Tensor:  # fmt: skip
    """Return each utterance's loss from the chosen body of `op`. `recorded` describes the topology to a trial."""
    _check_shapes(enc, pred, weight, bias, targets)
    batch, max_frames, width = enc.shape
    max_labels = targets.shape[1]
    classes = topology.tokens(len(weight))
    device = enc.device
    if classes < 1:
        raise ValueError(
            f"weight must have a row for each token and then one for each of the {len(topology.durations)} "
            f"durations, but it has only {len(weight)} rows"
        )
    check_range("blank", topology.blank, -classes, classes - 1)
    check_range("dropout", dropout, 0, 1, below=True)
    topology = replace(topology, blank=topology.blank % classes)
    if enc.is_cpu:
        targets = targets.cpu()
        frames = frames.cpu()
        labels = labels.cpu()
    refuse_bad_lengths("frames", frames, batch, 1, max_frames)
    refuse_bad_lengths("labels", labels, batch, 0, max_labels)
    refuse_bad_targets(targets, labels, classes, topology.blank)
    if batch == 0:
        return enc.sum((1, 2)).float()

    sizes = dict(batch=batch, frames=max_frames, labels=max_labels, width=width, classes=classes)
    body = kernels.body(op, f"asr.ops.{op}", device, **sizes, dropout=dropout, **recorded)
    dtype = torch.promote_types(enc.dtype, pred.dtype)
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
    enc, pred = (x.to(body.working_dtype(dtype)).contiguous() for x in (enc, pred))
    key = _seed_tensor(seed, device) if dropout else None
    with torch.cuda.device_of(enc):
        return body.loss(enc, pred, weight, bias, targets, frames, labels, topology, dropout, key)


def _seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    if seed is None:
        return torch.randint(2**62, (), device=device)
    if isinstance(seed, Tensor):
        return to_device(seed.long(), device)
    return torch.full((), seed % 2**63, device=device)


def _check_shapes(enc: Tensor, pred: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> None:
    shapes = {"enc": enc, "pred": pred, "weight": weight, "bias": bias, "targets": targets}
    if [x.dim() for x in shapes.values()] == [3, 3, 2, 1, 2]:
        batch, _, width = enc.shape
        pred_matches = pred.shape == (batch, targets.shape[1] + 1, width)
        weight_matches = weight.shape == (len(bias), width)
        if pred_matches and weight_matches and len(targets) == batch:
            return
    given = ", ".join(f"{name} {tuple(x.shape)}" for name, x in shapes.items())
    raise ValueError(
        f"expected enc (B, T, H), pred (B, U + 1, H), weight (V, H), bias (V), targets (B, U); got {given}"
    )
