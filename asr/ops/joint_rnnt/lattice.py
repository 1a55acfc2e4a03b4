"""The cells of a batch's lattices, packed into one list without padding, for the CPU's kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from asr.ops.joint_rnnt.dropout import cell_keys


@dataclass(frozen=True)
class Lattice:
    """The cells of all utterances. Cell (b, t, u) is utterance b at frame t, with u labels emitted.

    That cell has the index `starts[b] + t * widths[b] + u`.
    """

    size: int
    monotonic: bool  # a label also moves on to the next frame
    frames: Tensor  # (B)
    widths: Tensor  # (B) labels + 1
    starts: Tensor  # (B)
    has_path: Tensor  # (B)
    utterance: Tensor  # this and all later fields have one value for each cell
    last_frame: Tensor
    last_label: Tensor
    enc_row: Tensor
    pred_row: Tensor
    label: Tensor  # the label that leaves the cell; blank in the last column
    key: Tensor  # seeds the cell's dropout mask


def pack(
    targets: Tensor, frames: Tensor, labels: Tensor, max_frames: int, blank: int, seed: Tensor | None, monotonic: bool
) -> Lattice:
    """List the cells of a padded batch. Without a `seed`, there is no dropout and the keys mean nothing."""
    max_width = targets.shape[1] + 1
    widths = labels + 1
    ends = (frames * widths).cumsum(0)
    starts = ends - frames * widths
    index = torch.arange(int(ends[-1]))
    utterance = torch.searchsorted(ends, index, right=True)
    width = widths[utterance]
    offset = index - starts[utterance]
    t = offset // width
    u = offset % width
    last_label = u == width - 1
    pred_row = utterance * max_width + u
    label = torch.nn.functional.pad(targets, (0, 1)).flatten()[pred_row].masked_fill(last_label, blank)
    return Lattice(
        size=len(index),
        monotonic=monotonic,
        frames=frames,
        widths=widths,
        starts=starts,
        has_path=labels <= frames if monotonic else torch.ones_like(frames, dtype=torch.bool),
        utterance=utterance,
        last_frame=t == frames[utterance] - 1,
        last_label=last_label,
        enc_row=utterance * max_frames + t,
        pred_row=pred_row,
        label=label,
        key=index if seed is None else cell_keys(seed, utterance, t, u),
    )
