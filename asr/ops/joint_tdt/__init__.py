"""The joint network of a token-and-duration transducer (TDT) and its exact loss, in one op.

The bodies take the joint network from `asr.ops.joint_rnnt`, and add what differs: the durations and the lattice.
"""

from collections.abc import Iterable
from numbers import Integral

from torch import Tensor

from asr.errors import SettingError, check_range
from asr.ops.joint_rnnt.inputs import check_and_compute
from asr.ops.joint_rnnt.topology import Topology

LONGEST_DURATION = 10_000


def joint_tdt_loss(
    enc: Tensor,
    pred: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    frames: Tensor,
    labels: Tensor,
    durations: Iterable[int] = (0, 1, 2, 3, 4),
    blank: int = 0,
    sigma: float = 0.0,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
) -> Tensor:
    """Return each utterance's TDT loss, its negative log-likelihood, without ever holding all logits.

    The logits are `linear(relu(enc[:, :, None] + pred[:, None]), weight, bias)`: first those of the V tokens, and then
    those of the D durations, each part with its own softmax. An arc emits a token and moves on by a duration. A blank
    takes at least one frame, and a path ends with a blank that lands exactly on the utterance's end. An utterance
    without such a path gets an infinite loss and no gradient. Bad lengths and targets are treated as in
    `joint_rnnt_loss`.

    Args:
        enc: The encoder's output, of shape (B, T, H): utterances, frames and the joint network's width.
        pred: The predictor's output, of shape (B, U + 1, H), where U is the largest number of labels.
        weight: The weight of the joint network's output layer, of shape (V + D, H).
        bias: That layer's bias, of shape (V + D).
        targets: The transcripts, of shape (B, U).
        frames: The number of real frames in each utterance. It may stay on the CPU beside inputs on a GPU.
        labels: The number of real labels in each transcript. It may stay on the CPU too.
        durations: The frames that an arc can move on by, in the order of their rows. At least one must be above 0.
        blank: The token of blank. A negative number counts from the last token, so -1 is Parakeet's.
        sigma: This is taken from the log-probability of every arc, which favours paths with long durations.
        dropout: The probability of dropout after the ReLU.
        seed: The dropout mask depends only on this and on the position. If None, torch's generator draws it.
    """
    durations = checked_durations(durations)
    check_range("sigma", sigma, 0)
    tensors = enc, pred, weight, bias, targets, frames, labels
    topology = Topology(blank, durations=durations, sigma=float(sigma))
    return check_and_compute("joint_tdt", *tensors, topology, dropout, seed, durations=durations, sigma=topology.sigma)


def checked_durations(durations: Iterable[int]) -> tuple[int, ...]:
    """Return the durations as a tuple, or raise `SettingError` if no lattice can have them."""
    if not isinstance(durations, Iterable):
        raise SettingError("durations", durations, "a list of whole numbers, such as [0, 1, 2, 3, 4]")
    # The elements of a tensor are tensors, which do not count as numbers.
    listed = durations.tolist() if isinstance(durations, Tensor) else list(durations)
    if not all(isinstance(frames, Integral) and 0 <= int(frames) <= LONGEST_DURATION for frames in listed):
        raise SettingError("durations", listed, f"whole numbers of frames from 0 to {LONGEST_DURATION}")
    if len(set(listed)) < len(listed):
        raise SettingError("durations", listed, "a list in which no number comes twice")
    if not any(listed):
        raise SettingError("durations", listed, "a list with a number above 0, or else no path could reach the end")
    return tuple(map(int, listed))
