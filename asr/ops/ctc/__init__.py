"""The CTC loss. torch's own waits for the GPU at every call, to move lengths; this one never does."""

import torch
from torch import Tensor

from asr.ops import _dispatch
from asr.ops._checks import check_lengths, valid_targets
from asr.ops.transfer import to_device


def ctc_loss(logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """(B) negative log-likelihoods of logits (B, T, V) with blank 0, and (B) whether each transcript fits.

    A transcript that needs more frames than it has gets the loss 0 and no gradient.
    """
    (batch, max_frames, classes), device = logits.shape, logits.device
    frames, frames_ok = check_lengths("frames", frames, batch, 1, max_frames)
    labels, labels_ok = check_lengths("labels", labels, batch, 0, targets.shape[1])
    targets, targets_ok = valid_targets(targets, labels, classes, 0)
    targets, frames, labels = (to_device(x, device) for x in (targets, frames, labels))
    repeats = ((targets[:, 1:] == targets[:, :-1]) & (targets[:, 1:] != 0)).sum(1)
    fits = labels + repeats <= frames
    log_probs = logits.log_softmax(2, dtype=torch.promote_types(logits.dtype, torch.float32))
    with torch.cuda.device_of(logits):
        loss = _dispatch.body(__name__, device).loss(log_probs, targets, frames, labels * fits)
    ok = to_device(frames_ok, device) & to_device(labels_ok, device) & to_device(targets_ok, device)
    return loss * torch.where(ok, fits.to(loss.dtype), torch.nan), fits
