"""Speed perturbation and SpecAugment.

The few random numbers are drawn on the CPU, so that all shapes are known there and a seed means the
same on any device. The work on audio and features runs on the device.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.transforms import Resample

from asr.data.batch import Padded
from asr.errors import check_fields
from asr.ops.resample import resample
from asr.ops.transfer import to_device

_SPEEDS = 7  # audio is resampled to this many evenly spaced speeds, in whole percents


@dataclass(frozen=True)
class AugmentSettings:
    speed: float = 0.0  # speeds lie in 1 ± this
    any_speed: bool = False  # audio's length is scaled by any factor in that range, not by one of seven
    frequency_warp: float = 0.0  # the mel axis is scaled by 1 ± this
    frequency_masks: int = 0
    frequency_mask_share: float = 0.15  # the widest mask, as a share of the bins
    time_masks: int = 0
    time_mask_share: float = 0.05  # the longest mask, as a share of the utterance
    time_mask_frames: int | None = 20  # and in frames
    round_time_masks: bool = False  # that share to the nearest frame, not down

    def __post_init__(self) -> None:
        check_fields(self, "speed frequency_warp", 0, 0.5)
        check_fields(self, "frequency_mask_share time_mask_share", 0, 1)
        check_fields(self, "frequency_masks time_masks time_mask_frames", 0, 1000)


class SpeedPerturbation(nn.Module):
    """Resamples each utterance, which changes tempo and pitch together."""

    def __init__(self, speed: float) -> None:
        super().__init__()
        self.percents = [round(100 * factor) for factor in torch.linspace(1 - speed, 1 + speed, _SPEEDS).tolist()]
        self.resamplers = nn.ModuleList(Resample(percent, 100) for percent in self.percents)

    def forward(self, audio: Padded, generator: torch.Generator) -> Padded:
        choices = torch.randint(_SPEEDS, audio.lengths.shape, generator=generator)
        percents = torch.tensor(self.percents)[choices]
        lengths = (audio.lengths * 100 + percents - 1) // percents
        out = audio.values.new_zeros(len(lengths), int(lengths.max()))
        for choice in choices.unique().tolist():
            rows = to_device((choices == choice).nonzero()[:, 0], out.device)
            resampled = self.resamplers[choice](audio.values.index_select(0, rows))
            out.index_copy_(0, rows, F.pad(resampled, (0, out.shape[1] - resampled.shape[1])))
        return Padded(out, lengths)


def _factors(count: int, spread: float, generator: torch.Generator) -> Tensor:
    return 1 + spread * (2 * torch.rand(count, generator=generator) - 1)


def resample_freely(audio: Padded, speed: float, generator: torch.Generator) -> Padded:
    """Speed perturbation as MLPerf has it."""
    return Padded(*resample(audio.values, audio.lengths, _factors(len(audio.lengths), speed, generator)))


def _interpolate(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """x (B, T, bins) read linearly at the fractional `positions` (B, n) of dimension 1 or 2."""
    positions = positions.unsqueeze(3 - dim)
    shape = [positions.shape[axis] if axis == dim else size for axis, size in enumerate(x.shape)]
    below, above = (x.gather(dim, index.long().expand(shape)) for index in (positions.floor(), positions.ceil()))
    return below.lerp(above, positions.frac())


def stretch_time(features: Padded, speed: float, generator: torch.Generator) -> Padded:
    """Changes the tempo of cached features. Pitch stays; `warp_frequency` makes up for that."""
    old = features.lengths
    new = (old / _factors(len(old), speed, generator)).round().long().clamp(min=1)
    last, rate = to_device(torch.stack([old - 1, (old - 1) / (new - 1).clamp(min=1)]), features.values.device)
    positions = torch.arange(int(new.max()), device=last.device) * rate[:, None]
    return Padded(_interpolate(features.values, 1, positions.minimum(last[:, None])), new)


def warp_frequency(features: Padded, spread: float, generator: torch.Generator) -> Padded:
    x, bins = features.values, features.values.shape[2]
    positions = torch.arange(bins, device=x.device) * to_device(_factors(len(x), spread, generator), x.device)[:, None]
    return Padded(_interpolate(x, 2, positions.clamp(max=bins - 1)), features.lengths)


def _spans(count: int, widest: Tensor, extent: Tensor, places: Tensor, generator: torch.Generator) -> Tensor:
    """(B, places): whether each place lies in one of `count` random spans within its row's extent."""
    draws = torch.rand(2, len(extent), count, generator=generator, dtype=torch.float64)
    widths = (draws[0] * (widest[:, None] + 1)).long()
    starts = (draws[1] * (extent[:, None] - widths + 1)).long()
    starts, stops = to_device(torch.stack([starts, starts + widths]), places.device)[..., None]
    return ((places >= starts) & (places < stops)).any(1)


def spec_augment(features: Padded, settings: AugmentSettings, generator: torch.Generator) -> Padded:
    """Replaces bands and spans by the utterance's mean, which the model's normalisation turns into 0."""
    x, lengths = features.values, features.lengths
    times, bands = (torch.arange(size, device=x.device) for size in x.shape[1:])
    bins = torch.full_like(lengths, x.shape[2])
    in_band = _spans(settings.frequency_masks, (bins * settings.frequency_mask_share).long(), bins, bands, generator)
    share = settings.time_mask_share
    longest = ((lengths.double() * share).round() if settings.round_time_masks else lengths * share).long()
    if settings.time_mask_frames is not None:
        longest = longest.clamp(max=settings.time_mask_frames)
    in_span = _spans(settings.time_masks, longest, lengths, times, generator)
    count = to_device(lengths, x.device)[:, None, None]
    mean = (x * (times[:, None] < count)).sum(1, keepdim=True) / count.clamp(min=1)
    return Padded(torch.where(in_span[:, :, None] | in_band[:, None], mean, x), lengths)
