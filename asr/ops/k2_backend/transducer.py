"""The joint and k2's transducer losses, full and pruned. Blank is 0."""

from __future__ import annotations

from collections.abc import Callable

import k2
import torch
import torch.nn.functional as F
from torch import Tensor

_LM_ONLY_SCALE = 0.25  # icefall's smoothing of the simple loss


def _lattice(targets: Tensor, frames: Tensor, labels: Tensor, monotonic: bool) -> dict:
    boundary = torch.stack([0 * labels, 0 * labels, labels, frames], 1).long().to(targets.device)
    kind = "modified" if monotonic else "regular"
    return dict(symbols=targets.long(), termination_symbol=0, boundary=boundary, rnnt_type=kind, reduction="none")


def full_loss(
    enc: Tensor, pred: Tensor, joint: Callable[[Tensor], Tensor],
    targets: Tensor, frames: Tensor, labels: Tensor, monotonic: bool,
) -> Tensor:  # fmt: skip
    """Return the (B) losses. `joint` turns sums of enc (B, T, H) and pred (B, U + 1, H) into logits."""
    logits = joint(enc[:, :, None] + pred[:, None]).float()
    with torch.autocast(enc.device.type, enabled=False):
        return k2.rnnt_loss(logits, **_lattice(targets, frames, labels, monotonic))


def pruned_loss(
    enc: Tensor, pred: Tensor, joint: Callable[[Tensor], Tensor],
    targets: Tensor, frames: Tensor, labels: Tensor, monotonic: bool,
    enc_logits: Tensor, pred_logits: Tensor, width: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the (B) losses over `width` labels in each frame, and those of the additive joint that picks them."""
    # With fewer columns than `width`, k2 prints a warning at each step, and with none it fails.
    missing = width - targets.shape[1]
    if missing > 0:
        targets = F.pad(targets, (0, missing))
        pred = F.pad(pred, (0, 0, 0, missing))
        pred_logits = F.pad(pred_logits, (0, 0, 0, missing))
    lattice = _lattice(targets, frames, labels, monotonic)
    with torch.autocast(enc.device.type, enabled=False):
        simple, (by_label, by_blank) = k2.rnnt_loss_smoothed(
            pred_logits.float(), enc_logits.float(), lm_only_scale=_LM_ONLY_SCALE, am_only_scale=0.0,
            return_grad=True, **lattice,
        )  # fmt: skip
        ranges = k2.get_rnnt_prune_ranges(by_label, by_blank, lattice["boundary"], width)
    near_enc, near_pred = k2.do_rnnt_pruning(enc, pred, ranges)
    logits = joint(near_enc + near_pred).float()
    with torch.autocast(enc.device.type, enabled=False):
        return k2.rnnt_loss_pruned(logits, ranges=ranges, **lattice), simple
