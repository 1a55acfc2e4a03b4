"""Reverberation and noise for a batch of audio.

As with the other augmentations, `draw` works on the CPU, where it also reads the sounds that it has chosen. `apply`
works on the device, and never waits for it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.data.batch import Padded
from asr.features.sound_bank import SoundBank
from asr.ops.transfer import to_device

_LEAST_ENERGY = 1e-12  # keeps a silent utterance, or a silent stretch of noise, from dividing by zero


def _draw_rows(utterances: int, share: float, generator: torch.Generator) -> Tensor:
    """Return the rows of the utterances that are chosen, each with the probability `share`."""
    return (torch.rand(utterances, generator=generator) < share).nonzero()[:, 0]


def _is_real(audio: Padded, rows: Tensor) -> Tensor:
    """Return whether each sample of these rows, which are on the device, is no padding."""
    device = audio.values.device
    lengths = to_device(audio.lengths, device).index_select(0, rows)
    return torch.arange(audio.values.shape[1], device=device) < lengths[:, None]


def _matching_gain(samples: Tensor, target: Tensor) -> Tensor:
    """Return the factors (rows, 1) that give each row of `samples` the energy of that row of `target`."""
    energy = samples.square().sum(1, keepdim=True).clamp(min=_LEAST_ENERGY)
    return (target.square().sum(1, keepdim=True) / energy).sqrt()


class Reverberation(NamedTuple):
    """A convolution of some utterances with impulse responses. Each keeps its length and its power."""

    rows: Tensor
    responses: Tensor  # (rows, samples)

    @classmethod
    def draw(cls, utterances: int, bank: SoundBank, share: float, generator: torch.Generator) -> "Reverberation | None":
        """Return the responses of the chosen utterances, or None if none is chosen."""
        rows = _draw_rows(utterances, share, generator)
        if not len(rows):
            return None
        choices = torch.randint(len(bank), rows.shape, generator=generator)
        return cls(rows, Padded.of([bank.clip(choice) for choice in choices.tolist()]).values)

    def apply(self, audio: Padded) -> Padded:
        device = audio.values.device
        width = audio.values.shape[1]
        rows = to_device(self.rows, device)
        responses = to_device(self.responses, device)[:, :width].float()
        is_real = _is_real(audio, rows)
        dry = audio.values.index_select(0, rows) * is_real
        size = 1 << (width + responses.shape[1]).bit_length()  # a power of two, so that cuFFT needs few plans
        spectrum = torch.fft.rfft(dry, size) * torch.fft.rfft(responses, size)
        wet = torch.fft.irfft(spectrum, size)[:, :width] * is_real
        return Padded(audio.values.index_copy(0, rows, wet * _matching_gain(wet, dry)), audio.lengths)


class AddedNoise(NamedTuple):
    """Noise that is added to some utterances, from their first sample to their last."""

    rows: Tensor
    noise: Tensor  # (rows, samples), with zeros beyond the end of each utterance
    levels: Tensor  # the noise's amplitude as a multiple of the speech's, of shape (rows, 1)

    @classmethod
    def draw(
        cls, lengths: Tensor, bank: SoundBank, share: float, snr: tuple[float, float], generator: torch.Generator
    ) -> "AddedNoise | None":
        """Return the noise of the chosen utterances, or None if none is chosen. `snr` is a range in decibels."""
        rows = _draw_rows(len(lengths), share, generator)
        if not len(rows):
            return None
        starts = (torch.rand(len(rows), generator=generator, dtype=torch.float64) * bank.samples).long()
        lowest, highest = snr
        decibels = lowest + (highest - lowest) * torch.rand(len(rows), 1, generator=generator)
        stretches = list(map(bank.stretch, starts.tolist(), lengths[rows].tolist()))
        return cls(rows, Padded.of(stretches).values, 10 ** (-decibels / 20))

    def apply(self, audio: Padded) -> Padded:
        device = audio.values.device
        rows = to_device(self.rows, device)
        speech = audio.values.index_select(0, rows) * _is_real(audio, rows)
        noise = to_device(self.noise, device).float()
        noise = F.pad(noise, (0, speech.shape[1] - noise.shape[1]))
        gains = _matching_gain(noise, speech) * to_device(self.levels, device)
        return Padded(audio.values.index_copy(0, rows, speech + gains * noise), audio.lengths)
