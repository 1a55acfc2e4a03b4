"""The transducer's joint network and its exact loss, in one op."""

import torch
from torch import Tensor

from asr.errors import check_range
from asr.ops import kernels
from asr.ops._checks import refuse_bad_lengths, refuse_bad_targets
from asr.ops.transfer import to_device


def joint_rnnt_loss(
    enc: Tensor,
    pred: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    frames: Tensor,
    labels: Tensor,
    blank: int = 0,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    *,
    monotonic: bool = False,
) -> Tensor:
    """Return each utterance's transducer loss, its negative log-likelihood, without ever holding all logits.

    The logits are `linear(relu(enc[:, :, None] + pred[:, None]), weight, bias)`. Padding is not computed. A length or
    a target that is out of range raises a `ValueError` if it is on the CPU. If it is on a GPU, where reading it would
    wait for the device, it makes that utterance's loss NaN.

    Args:
        enc: The encoder's output, of shape (B, T, H): utterances, frames and the joint network's width.
        pred: The predictor's output, of shape (B, U + 1, H), where U is the largest number of labels.
        weight: The weight of the joint network's output layer, of shape (V, H), where V is the number of classes.
        bias: That layer's bias, of shape (V).
        targets: The transcripts, of shape (B, U).
        frames: The number of real frames in each utterance. It may stay on the CPU beside inputs on a GPU.
        labels: The number of real labels in each transcript. It may stay on the CPU too.
        blank: The class of blank. A negative number counts from the end.
        dropout: The probability of dropout after the ReLU.
        seed: The dropout mask depends only on this and on the position. If None, torch's generator draws it.
        monotonic: Whether a frame emits at most one label, as in k2's "modified" lattice. An utterance with more
            labels than frames then gets an infinite loss and no gradient.
    """
    _check_shapes(enc, pred, weight, bias, targets)
    batch, max_frames, width = enc.shape
    max_labels = targets.shape[1]
    classes = len(weight)
    device = enc.device
    check_range("blank", blank, -classes, classes - 1)
    check_range("dropout", dropout, 0, 1, below=True)
    blank %= classes
    if enc.is_cpu:
        targets = targets.cpu()
        frames = frames.cpu()
        labels = labels.cpu()
    refuse_bad_lengths("frames", frames, batch, 1, max_frames)
    refuse_bad_lengths("labels", labels, batch, 0, max_labels)
    refuse_bad_targets(targets, labels, classes, blank)
    if batch == 0:
        return enc.sum((1, 2)).float()

    sizes = dict(batch=batch, frames=max_frames, labels=max_labels, width=width, classes=classes)
    body = kernels.body("joint_rnnt", __name__, device, **sizes, dropout=dropout, monotonic=monotonic)
    dtype = torch.promote_types(enc.dtype, pred.dtype)
    if torch.is_autocast_enabled(device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device.type)
    enc, pred = (x.to(body.working_dtype(dtype)).contiguous() for x in (enc, pred))
    key = _seed_tensor(seed, device) if dropout else None
    with torch.cuda.device_of(enc):
        return body.loss(enc, pred, weight, bias, targets, frames, labels, blank, dropout, key, monotonic)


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
