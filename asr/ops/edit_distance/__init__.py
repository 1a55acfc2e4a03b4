"""Batched edit distance, split into insertions, deletions and substitutions as Kaldi's compute-wer does."""

import torch
from torch import Tensor

from asr.ops import kernels
from asr.ops._checks import check_lengths
from asr.ops.transfer import to_device

MAX_TOKENS = 2**19 - 1  # the GPU kernel packs three counts into one int64


def edit_distance(ref: Tensor, hyp: Tensor, ref_lengths: Tensor, hyp_lengths: Tensor) -> Tensor:
    """Count the edits that turn each reference into its hypothesis.

    Where several moves into a cell of the table cost the same, an insertion is preferred, and then a deletion.

    Args:
        ref: The references as integers, of shape (batch, tokens).
        hyp: The hypotheses as integers, of shape (batch, tokens).
        ref_lengths: The number of real tokens in each reference.
        hyp_lengths: The number of real tokens in each hypothesis.

    Returns:
        The insertions, deletions and substitutions, of shape (batch, 3). A length that is out of range raises a
        `ValueError` if it is on the CPU. If it is on a GPU, that pair's counts are -1.
    """
    if ref.dim() != 2 or hyp.dim() != 2 or len(ref) != len(hyp) or ref.is_floating_point() or hyp.is_floating_point():
        raise ValueError(f"expected integer ref (B, R) and hyp (B, H); got {tuple(ref.shape)} and {tuple(hyp.shape)}")
    if max(ref.shape[1], hyp.shape[1]) > MAX_TOKENS:
        raise ValueError(f"a sequence may have at most {MAX_TOKENS} tokens")
    device = ref.device
    checked_ref = check_lengths("ref_lengths", ref_lengths, len(ref), 0, ref.shape[1])
    checked_hyp = check_lengths("hyp_lengths", hyp_lengths, len(ref), 0, hyp.shape[1])
    counts = torch.empty(len(ref), 3, dtype=torch.int64, device=device)
    if len(ref):
        inputs = [to_device(x.long().contiguous(), device) for x in (ref, hyp, checked_ref.values, checked_hyp.values)]
        body = kernels.body("edit_distance", __name__, device, batch=len(ref), tokens=ref.shape[1])
        with torch.cuda.device_of(ref):
            body.count_edits(*inputs, counts)
    for checked in checked_ref, checked_hyp:
        if checked.valid is not None:
            counts.masked_fill_(~checked.valid.to(device)[:, None], -1)
    return counts
