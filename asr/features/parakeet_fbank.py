"""The features of NVIDIA's Parakeet models, for a whole batch on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.devices import padded_length
from asr.features.base import FrontEnd
from asr.features.fbank import PREEMPHASIS, FeatureSettings
from asr.ops.transfer import to_device

_ADDED_ENERGY = 2**-24


class ParakeetFbank(FrontEnd):
    """Parakeet's log-mel filter bank. Normalising each utterance is left to `encoder.normalise=mean_and_variance`.

    Args:
        settings: The sample rate and the mel filters.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, settings: FeatureSettings) -> None:
        super().__init__()
        self.shift = settings.shift_samples
        self.fft_size = settings.fft_size
        self.register_buffer("window", torch.hann_window(settings.frame_samples, periodic=False), persistent=False)
        self.register_buffer("filters", settings.mel_filters().T.contiguous(), persistent=False)

    def output_lengths(self, samples: Tensor) -> Tensor:
        return samples // self.shift

    def forward(self, audio: Tensor, samples: Tensor, seed: int | None = 0) -> tuple[Tensor, Tensor]:
        """Return the features (B, T, bins) of audio (B, N), and their lengths. Nothing is random."""
        frames = self.output_lengths(samples)
        longest = int(frames.max())
        if longest == 0:
            return audio.new_zeros(len(audio), 0, self.filters.shape[1]), frames
        emphasised = audio - PREEMPHASIS * F.pad(audio[:, :-1], (1, 0))
        is_padding = torch.arange(audio.shape[1], device=audio.device) >= to_device(samples, audio.device)[:, None]
        x = self._windows(emphasised.masked_fill_(is_padding, 0), padded_length(longest, audio.device))
        spectrum = torch.fft.rfft(x * self.window, self.fft_size)
        energy = (spectrum.real.square() + spectrum.imag.square()) @ self.filters
        return (energy[:, :longest] + _ADDED_ENERGY).log(), frames

    def _windows(self, audio: Tensor, frames: int) -> Tensor:
        """Return the samples (B, frames, length) around each multiple of the shift, with zeros beyond the ends."""
        length = len(self.window)
        before = length // 2
        after = (frames - 1) * self.shift + length - before - audio.shape[1]
        return F.pad(audio, (before, after)).unfold(1, length, self.shift)
