"""Averages a network's outputs over slightly different copies of a batch's features."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from asr.data.batch import Padded
from asr.features.augment import FrequencyWarp
from asr.ops.transfer import to_device
from asr.search import DecodeSettings


def averaged_over_copies(
    network: Callable[[Padded], tuple[Tensor, Tensor]], features: Padded, settings: DecodeSettings
) -> tuple[Tensor, Tensor]:
    """Return the mean of the network's outputs for `settings.copies` copies of the features, and their lengths."""
    if settings.copies == 1:
        return network(features)
    copies = perturbed_copies(features, settings.copies, settings.copy_warp)
    total, frames = network(next(copies))
    for copy in copies:
        outputs, _ = network(copy)
        total = total + outputs
    return total / settings.copies, frames


def perturbed_copies(features: Padded, count: int, warp: float) -> Iterator[Padded]:
    """Yield `count` copies, which go evenly from one frame late and warped by -`warp` to the opposite.

    A model that lowers the frame rate sees other frames after a shift, and a warp imitates another voice, so the
    copies' errors differ in part. Of an odd number, the middle copy is unchanged.
    """
    for index in range(count):
        position = (2 * index - (count - 1)) / max(count - 1, 1)  # from -1 to 1
        if position == 0 or features.values.shape[1] == 0:
            yield features
        else:
            factors = torch.full((len(features.lengths),), 1 + position * warp)
            yield FrequencyWarp(factors).apply(_shifted(features, round(position)))


def _shifted(features: Padded, offset: int) -> Padded:
    """Put frame t + `offset` in the place of frame t. Each utterance's own first or last frame fills the gap."""
    values = features.values
    last_frames = to_device(features.lengths, values.device)[:, None] - 1
    frames = torch.arange(values.shape[1], device=values.device) + offset
    sources = frames.minimum(last_frames).clamp(min=0)
    return Padded(values.take_along_dim(sources[..., None], 1), features.lengths)
