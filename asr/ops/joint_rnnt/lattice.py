"""The cells of a batch's lattices, packed into one list without padding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from asr.ops.transfer import to_device

MASK32 = 0xFFFFFFFF
# Below 2**31, so that products of 32-bit values fit in int64.
MIX_A, MIX_B, UNIT_STRIDE = 0x21F0AAAD, 0x735A2D97, 0x3C6EF35F


def mix(x: Tensor) -> Tensor:
    """A 32-bit integer hash. Both kernels repeat it, so every device draws the same dropout mask."""
    x = x & MASK32
    x = ((x ^ (x >> 16)) * MIX_A) & MASK32
    x = ((x ^ (x >> 15)) * MIX_B) & MASK32
    return x ^ (x >> 15)


def cell_keys(seed: Tensor, utterance: Tensor, t: Tensor, u: Tensor) -> Tensor:
    return mix(mix(mix(mix(mix(seed) + (seed >> 32)) + utterance) + t) + u)


def drop_threshold(dropout: float) -> int:
    """A unit is kept when the top 24 bits of its hash reach this value."""
    return round(dropout * 2**24)


@dataclass(frozen=True)
class Lattice:
    """Cell (b, t, u) has the index starts[b] + t * widths[b] + u."""

    size: int  # at least the number of cells; the surplus is not `live`
    max_width: int
    monotonic: bool  # a label also moves on to the next frame
    frames: Tensor  # (B)
    widths: Tensor  # (B) labels + 1
    starts: Tensor  # (B)
    has_path: Tensor  # (B)
    utterance: Tensor  # this and the rest have one value a cell
    live: Tensor
    last_frame: Tensor
    last_label: Tensor
    enc_row: Tensor
    pred_row: Tensor
    label: Tensor  # the label that leaves the cell; blank in the last column
    key: Tensor  # seeds the cell's dropout mask


def _count_cells(frames: Tensor, labels: Tensor, padded: int) -> int:
    # Counting from lengths on a GPU would wait for it, so there the padded count stands in.
    return int((frames * (labels + 1)).sum()) if frames.device.type == labels.device.type == "cpu" else padded


def pack(
    targets: Tensor, frames: Tensor, labels: Tensor, max_frames: int, blank: int, seed: Tensor | None, monotonic: bool
) -> Lattice:
    device, batch, max_width = targets.device, targets.shape[0], targets.shape[1] + 1
    size = _count_cells(frames, labels, batch * max_frames * max_width)
    frames, widths = to_device(frames, device), to_device(labels, device) + 1
    ends = (frames * widths).cumsum(0)
    starts = ends - frames * widths
    index = torch.arange(size, device=device)
    live = index < ends[-1]
    index = index * live
    utterance = torch.searchsorted(ends, index, right=True)
    width, offset = widths[utterance], index - starts[utterance]
    t, u = offset // width, offset % width
    last_label = u == width - 1
    pred_row = utterance * max_width + u
    label = torch.nn.functional.pad(targets, (0, 1)).flatten()[pred_row].masked_fill(last_label, blank)
    return Lattice(
        size=size,
        max_width=max_width,
        monotonic=monotonic,
        frames=frames,
        widths=widths,
        starts=starts,
        has_path=(widths - 1 <= frames) | (not monotonic),
        utterance=utterance,
        live=live,
        last_frame=t == frames[utterance] - 1,
        last_label=last_label,
        enc_row=utterance * max_frames + t,
        pred_row=pred_row,
        label=label,
        key=index if seed is None else cell_keys(seed, utterance, t, u),
    )
