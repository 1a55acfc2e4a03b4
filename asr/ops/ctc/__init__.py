"""The CTC loss. The fused body never waits for a GPU; torch's own does so at every call, to read the lengths."""

import torch
from torch import Tensor

from asr.ops import kernels
from asr.ops._checks import check_lengths, check_targets, nan_unless_valid
from asr.ops.transfer import to_device


def ctc_loss(logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the CTC loss of each utterance in a padded batch.

    Args:
        logits: The unnormalised scores, of shape (batch, frames, classes). Class 0 is blank.
        targets: The transcripts, of shape (batch, labels).
        frames: The number of real frames in each utterance.
        labels: The number of real labels in each transcript.

    Returns:
        Each utterance's negative log-likelihood, and whether its transcript fits its frames. One that does not fit
        gets the loss 0 and no gradient.
    """
    batch, max_frames, classes = logits.shape
    max_labels = targets.shape[1]
    checked_frames = check_lengths("frames", frames, batch, 1, max_frames)
    checked_labels = check_lengths("labels", labels, batch, 0, max_labels)
    checked_targets = check_targets(targets, checked_labels.values, classes, 0)
    checked = checked_targets, checked_frames, checked_labels
    targets, frames, labels = (to_device(each.values, logits.device) for each in checked)

    # A blank must stand between two equal labels, and takes a frame.
    repeats = ((targets[:, 1:] == targets[:, :-1]) & (targets[:, 1:] != 0)).sum(1)
    fits = labels + repeats <= frames
    log_probs = logits.log_softmax(2, dtype=torch.promote_types(logits.dtype, torch.float32))
    body = kernels.body(
        "ctc", __name__, logits.device, batch=batch, frames=max_frames, labels=max_labels, classes=classes
    )
    # `fits` is a mask: a transcript that does not fit counts as empty, so that its loss is finite, and is then zeroed.
    with torch.cuda.device_of(logits):
        losses = body.loss(log_probs, targets, frames, labels * fits)
    return nan_unless_valid(losses * fits, *checked), fits
