"""The transducer's joint network and its exact loss, in one op."""

from torch import Tensor

from asr.ops.joint_rnnt.inputs import check_and_compute
from asr.ops.joint_rnnt.topology import Topology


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
    tensors = enc, pred, weight, bias, targets, frames, labels
    topology = Topology(blank, monotonic=bool(monotonic))
    return check_and_compute("joint_rnnt", *tensors, topology, dropout, seed, monotonic=monotonic)
