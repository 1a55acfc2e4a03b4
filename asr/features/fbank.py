"""The settings of the log-mel front ends, and Kaldi's filter bank for a batch on any device."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchaudio.compliance.kaldi import get_mel_banks
from torchaudio.functional import melscale_fbanks

from asr.devices import padded_length
from asr.errors import SettingError, check_choice, check_range
from asr.features.base import FrontEnd, FrontEndSettings
from asr.ops.transfer import to_device

PREEMPHASIS = 0.97
_WINDOW_SECONDS = {"kaldi": 0.025, "mlperf": 0.020, "parakeet": 0.025}


@dataclass(frozen=True)
class FeatureSettings(FrontEndSettings):
    """A log-mel filter bank with one frame every 10 ms. The defaults are what sherpa-onnx computes.

    Attributes:
        num_mel_bins: The number of mel filters, and so of values in each frame.
        low_freq: The lower edge of the lowest filter, in hertz.
        high_freq: The upper edge of the highest filter, in hertz. At or below 0, it is an offset from half the
            sample rate.
        kind: `kaldi` is Kaldi's filter bank, with 25 ms windows. `mlperf` is that of MLPerf's RNN-T, which has 20 ms
            windows, adds dither and normalises each utterance. `parakeet` is that of NVIDIA's Parakeet models.
    """

    num_mel_bins: int = 80
    low_freq: float = 20.0
    high_freq: float = -400.0
    kind: str = "kaldi"

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, *_WINDOW_SECONDS)
        check_range("num_mel_bins", self.num_mel_bins, 4, 512)
        super().__post_init__()
        nyquist = self.sample_rate / 2
        check_range("high_freq", self.high_freq, -nyquist, nyquist, above=True)
        check_range("low_freq", self.low_freq, 0, self.upper_edge, below=True)
        if not self.mel_filters().any(1).all():
            raise SettingError("num_mel_bins", self.num_mel_bins, "lower, since some of its filters are empty")

    @property
    def frame_shift(self) -> float:
        """The seconds from one feature frame to the next."""
        return 0.010

    @property
    def dimension(self) -> int:
        """The number of values in each feature frame."""
        return self.num_mel_bins

    @property
    def upper_edge(self) -> float:
        """The upper edge of the highest filter, in hertz."""
        return self.high_freq if self.high_freq > 0 else self.high_freq + self.sample_rate / 2

    @property
    def shift_samples(self) -> int:
        """The samples from one frame to the next."""
        return int(self.sample_rate * self.frame_shift)

    @property
    def frame_samples(self) -> int:
        """The samples in one frame's window."""
        return int(self.sample_rate * _WINDOW_SECONDS[self.kind])

    @property
    def fft_size(self) -> int:
        """The smallest power of two that holds a window."""
        return 1 << (self.frame_samples - 1).bit_length()

    def mel_filters(self) -> Tensor:
        """Return the weight (mel bins, FFT bins) that each filter gives to each frequency."""
        band = (self.low_freq, self.upper_edge)
        with warnings.catch_warnings(action="ignore"):  # empty filters get an error of our own
            if self.kind != "kaldi":
                fft_bins = self.fft_size // 2 + 1
                return melscale_fbanks(fft_bins, *band, self.num_mel_bins, self.sample_rate, "slaney", "slaney").T
            no_vtln = (100.0, -500.0, 1.0)
            return get_mel_banks(self.num_mel_bins, self.fft_size, self.sample_rate, *band, *no_vtln)[0]

    def build(self) -> FrontEnd:
        if self.kind == "mlperf":
            from asr.features.mlperf_fbank import MlperfFbank  # that module imports this one

            return MlperfFbank(self)
        if self.kind == "parakeet":
            from asr.features.parakeet_fbank import ParakeetFbank

            return ParakeetFbank(self)
        return Fbank(self)

    def cache_identity(self) -> dict[str, Any]:
        identity = super().cache_identity()
        if type(self) is FeatureSettings:
            del identity["_target_"]  # existing caches have keys that name no class
        return identity


class Fbank(FrontEnd):
    """Kaldi's log-mel filter bank, without dither and with `snip_edges=false`.

    Args:
        settings: The sample rate and the mel filters.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, settings: FeatureSettings) -> None:
        super().__init__()
        self.shift = settings.shift_samples
        self.length = settings.frame_samples
        self.fft_size = settings.fft_size
        povey_window = torch.hann_window(self.length, periodic=False) ** 0.85
        self.register_buffer("window", povey_window, persistent=False)
        self.register_buffer("filters", settings.mel_filters().T.contiguous(), persistent=False)

    def output_lengths(self, samples: Tensor) -> Tensor:
        return (samples + self.shift // 2) // self.shift

    def forward(self, audio: Tensor, samples: Tensor, seed: int | None = 0) -> tuple[Tensor, Tensor]:
        """Return the features (B, T, bins) of audio (B, N), and their lengths. Nothing is random."""
        frames = self.output_lengths(samples)
        longest = int(frames.max())
        if longest == 0:
            return audio.new_zeros(len(audio), 0, self.filters.shape[1]), frames
        x = self._windows(audio, samples, padded_length(longest, audio.device))
        x = x - x.mean(2, keepdim=True)
        previous = torch.cat([x[..., :1], x[..., :-1]], 2)
        x = (x - PREEMPHASIS * previous) * self.window
        spectrum = torch.fft.rfft(x, self.fft_size)[..., :-1]
        energy = (spectrum.real.square() + spectrum.imag.square()) @ self.filters
        return energy[:, :longest].clamp(min=torch.finfo(torch.float32).eps).log(), frames

    def _windows(self, audio: Tensor, samples: Tensor, frames: int) -> Tensor:
        """Return the samples (B, frames, length) of centred frames, with each utterance mirrored at its own ends."""
        period = 2 * to_device(samples, audio.device).clamp(min=1)[:, None]
        first = self.shift // 2 - self.length // 2
        stop = first + (frames - 1) * self.shift + self.length
        index = torch.arange(first, stop, device=audio.device) % period
        mirrored = audio.gather(1, torch.minimum(index, period - 1 - index))
        return mirrored.unfold(1, self.length, self.shift)
