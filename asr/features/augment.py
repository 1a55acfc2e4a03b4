"""Speed perturbation, frequency warping and SpecAugment.

Each has two parts. `draw` makes its few random numbers on the CPU, so that all shapes are known there, a seed means
the same on any device, and the trainer can send all of them in one copy. The work on audio and features then runs on
the device.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.transforms import Resample

from asr.data.batch import Padded
from asr.devices import padded_length
from asr.errors import SettingError, check_fields, check_range
from asr.ops.resample import resample, resampling_plan
from asr.ops.transfer import to_device

_SPEEDS = 7  # audio is resampled to this many evenly spaced speeds, in whole percents


@dataclass(frozen=True)
class AugmentSettings:
    """The random changes to each training utterance. All are off by default.

    Attributes:
        speed: Each utterance gets a random speed within 1 ± this. Audio is resampled, which changes tempo and pitch.
            Cached features are stretched in time, which changes only the tempo.
        any_speed: Whether audio's length is scaled by any factor in that range. If false, one of seven evenly spaced
            speeds is drawn. It has no effect on cached features.
        frequency_warp: The mel axis is scaled by a random factor within 1 ± this, which imitates a change of pitch.
        frequency_masks: The number of SpecAugment's frequency masks in each utterance.
        frequency_mask_share: The width of the widest frequency mask, as a fraction of the mel bins.
        time_masks: The number of SpecAugment's time masks in each utterance.
        time_mask_share: The length of the longest time mask, as a fraction of the utterance.
        time_mask_frames: No time mask is longer than this many frames. If null, only the fraction limits it.
        round_time_masks: Whether that fraction of the utterance is rounded to the nearest frame, as in MLPerf. If
            false, it is rounded down.
        noise: A folder of noise recordings to mix in. Training then reads audio, whatever `features.train_from` is.
        noise_share: The probability that an utterance gets noise.
        noise_snr: The lowest and the highest ratio of the speech's power to the noise's, in decibels.
        reverb: A folder of rooms' impulse responses to convolve the speech with. Training then reads audio, too.
        reverb_share: The probability that an utterance gets reverberation.
    """

    speed: float = 0.0
    any_speed: bool = False
    frequency_warp: float = 0.0
    frequency_masks: int = 0
    frequency_mask_share: float = 0.15
    time_masks: int = 0
    time_mask_share: float = 0.05
    time_mask_frames: int | None = 20
    round_time_masks: bool = False
    noise: str | None = None
    noise_share: float = 0.5
    noise_snr: tuple[float, float] = (0.0, 20.0)
    reverb: str | None = None
    reverb_share: float = 0.3

    def __post_init__(self) -> None:
        check_fields(self, "speed frequency_warp", 0, 0.5)
        check_fields(self, "frequency_mask_share time_mask_share noise_share reverb_share", 0, 1)
        check_fields(self, "frequency_masks time_masks time_mask_frames", 0, 1000)
        for decibels in self.noise_snr:
            check_range("noise_snr", decibels, -100, 100)
        if self.noise_snr[0] > self.noise_snr[1]:
            raise SettingError("noise_snr", list(self.noise_snr), "the lowest ratio first, and then the highest")
        for name in "noise", "reverb":
            if getattr(self, name) == "":  # as an unset shell variable leaves it
                raise SettingError(name, "", "a folder, or null")

    @property
    def mixes_sounds(self) -> bool:
        """Whether noise or reverberation is added, which takes audio in place of cached features."""
        return self.noise is not None or self.reverb is not None


class SpeedChoices(NamedTuple):
    """The speed that `SpeedPerturbation` has drawn for each utterance."""

    rows_by_speed: list[tuple[int, Tensor]]  # each speed's number, and the utterances that get it
    lengths: Tensor  # in samples, after resampling


class SpeedPerturbation(nn.Module):
    """Resamples each utterance to one of seven speeds, which changes tempo and pitch together.

    Args:
        speed: The speeds are evenly spaced within 1 ± this.
    """

    def __init__(self, speed: float) -> None:
        super().__init__()
        self.percents = [round(100 * factor) for factor in torch.linspace(1 - speed, 1 + speed, _SPEEDS).tolist()]
        self.resamplers = nn.ModuleList(Resample(percent, 100) for percent in self.percents)

    def draw(self, lengths: Tensor, generator: torch.Generator) -> SpeedChoices:
        choices = torch.randint(_SPEEDS, lengths.shape, generator=generator)
        percents = torch.tensor(self.percents)[choices]
        rows_by_speed = [(choice, (choices == choice).nonzero()[:, 0]) for choice in choices.unique().tolist()]
        return SpeedChoices(rows_by_speed, (lengths * 100 + percents - 1) // percents)

    def forward(self, audio: Padded, choices: SpeedChoices) -> Padded:
        samples = audio.values
        out = samples.new_zeros(len(samples), int(choices.lengths.max()))
        samples = _pad_to(samples, padded_length(samples.shape[1], samples.device))
        for choice, host_rows in choices.rows_by_speed:
            rows = to_device(host_rows, out.device)
            resampled = self.resamplers[choice](samples.index_select(0, rows))
            out.index_copy_(0, rows, _pad_to(resampled, out.shape[1]))
        return Padded(out, choices.lengths)


def _pad_to(audio: Tensor, width: int) -> Tensor:
    """Return audio (B, N) cut off or filled with zeros to `width` samples."""
    return audio if width == audio.shape[1] else F.pad(audio, (0, width - audio.shape[1]))


def _draw_factors(count: int, spread: float, generator: torch.Generator) -> Tensor:
    """Return `count` factors that are uniform within 1 ± `spread`."""
    return 1 + spread * (2 * torch.rand(count, generator=generator) - 1)


class FreeResampling(NamedTuple):
    """MLPerf's speed perturbation, which scales the length of each utterance's audio by any factor."""

    factors: Tensor
    plan: Tensor  # the table that `resample` makes of them, so that it can be sent to the device in advance
    lengths: Tensor  # in samples, after resampling

    @classmethod
    def draw(cls, lengths: Tensor, speed: float, generator: torch.Generator) -> "FreeResampling":
        factors = _draw_factors(len(lengths), speed, generator)
        plan = resampling_plan(lengths, factors)
        return cls(factors, plan, plan[:, 1].contiguous())

    def apply(self, audio: Padded) -> Padded:
        return Padded(*resample(audio.values, audio.lengths, self.factors))


def _interpolate(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    """Read x (B, T, bins) at the fractional `positions` (B, n) of dimension 1 or 2, by linear interpolation."""
    positions = positions[:, :, None] if dim == 1 else positions[:, None, :]
    shape = list(x.shape)
    shape[dim] = positions.shape[dim]
    below = x.gather(dim, positions.floor().long().expand(shape))
    above = x.gather(dim, positions.ceil().long().expand(shape))
    return below.lerp(above, positions.frac())


class TimeStretch(NamedTuple):
    """A change of tempo for cached features. The pitch stays, which `FrequencyWarp` makes up for."""

    last_frames: Tensor  # the position of each utterance's last frame, before stretching
    strides: Tensor  # the old frames from one new frame to the next
    lengths: Tensor  # in frames, after stretching

    @classmethod
    def draw(cls, lengths: Tensor, speed: float, generator: torch.Generator) -> "TimeStretch":
        new_lengths = (lengths / _draw_factors(len(lengths), speed, generator)).round().long().clamp(min=1)
        last_frames = (lengths - 1).float()
        return cls(last_frames, last_frames / (new_lengths - 1).clamp(min=1), new_lengths)

    def apply(self, features: Padded) -> Padded:
        device = features.values.device
        positions = torch.arange(int(self.lengths.max()), device=device) * to_device(self.strides, device)[:, None]
        positions = positions.minimum(to_device(self.last_frames, device)[:, None])
        return Padded(_interpolate(features.values, 1, positions), self.lengths)


class FrequencyWarp(NamedTuple):
    """A scaling of each utterance's mel axis."""

    factors: Tensor

    @classmethod
    def draw(cls, utterances: int, spread: float, generator: torch.Generator) -> "FrequencyWarp":
        return cls(_draw_factors(utterances, spread, generator))

    def apply(self, features: Padded) -> Padded:
        x = features.values
        bins = x.shape[2]
        positions = torch.arange(bins, device=x.device) * to_device(self.factors, x.device)[:, None]
        return Padded(_interpolate(x, 2, positions.clamp(max=bins - 1)), features.lengths)


def _draw_spans(count: int, widest: Tensor, extent: Tensor, generator: torch.Generator) -> Tensor:
    """Return the starts and stops (2, B, count) of random spans, each within its utterance's `extent`."""
    draws = torch.rand(2, len(extent), count, generator=generator, dtype=torch.float64)
    widths = (draws[0] * (widest[:, None] + 1)).long()
    starts = (draws[1] * (extent[:, None] - widths + 1)).long()
    return torch.stack([starts, starts + widths])


def _in_any_span(places: Tensor, spans: Tensor) -> Tensor:
    """Return whether each of `places` lies in one of an utterance's spans, with the shape (B, places)."""
    starts, stops = to_device(spans, places.device)[..., None]
    return ((places >= starts) & (places < stops)).any(1)


class SpecAugment(NamedTuple):
    """Masks that replace bands and spans of time by the utterance's mean, which normalisation turns into 0."""

    bands: Tensor
    time_spans: Tensor

    @classmethod
    def draw(cls, lengths: Tensor, bins: int, settings: AugmentSettings, generator: torch.Generator) -> "SpecAugment":
        all_bins = torch.full_like(lengths, bins)
        widest = (all_bins * settings.frequency_mask_share).long()
        bands = _draw_spans(settings.frequency_masks, widest, all_bins, generator)
        if settings.round_time_masks:
            longest = (lengths.double() * settings.time_mask_share).round().long()
        else:
            longest = (lengths * settings.time_mask_share).long()
        if settings.time_mask_frames is not None:
            longest = longest.clamp(max=settings.time_mask_frames)
        return cls(bands, _draw_spans(settings.time_masks, longest, lengths, generator))

    def apply(self, features: Padded) -> Padded:
        x = features.values
        times = torch.arange(x.shape[1], device=x.device)
        in_band = _in_any_span(torch.arange(x.shape[2], device=x.device), self.bands)
        in_time_span = _in_any_span(times, self.time_spans)
        lengths = to_device(features.lengths, x.device)[:, None, None]
        is_real = times[:, None] < lengths
        mean = x.where(is_real, 0).sum(1, keepdim=True) / lengths.clamp(min=1)
        return Padded(torch.where(in_time_span[:, :, None] | in_band[:, None], mean, x), features.lengths)
