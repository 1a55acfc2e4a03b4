"""The features' settings, and Kaldi's log-mel filter bank for a batch on any device. The defaults are sherpa-onnx's."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchaudio.compliance.kaldi import get_mel_banks
from torchaudio.functional import melscale_fbanks

from asr.errors import SettingError, check_choice, check_range
from asr.ops.transfer import to_device

FRAME_SHIFT = 0.010  # seconds
PREEMPHASIS = 0.97
_FRAME_LENGTHS = {"kaldi": 0.025, "mlperf": 0.020}


@dataclass(frozen=True)
class FeatureSettings:
    sample_rate: int = 16000
    num_mel_bins: int = 80
    low_freq: float = 20.0
    high_freq: float = -400.0  # at or below 0: an offset from half the sample rate
    train_from: str = "cache"  # or "audio": computed on the training device for every batch
    kind: str = "kaldi"  # or "mlperf", which also normalises each utterance
    trim_db: float | None = None  # edges this far below the utterance's loudest part are cut off

    def __post_init__(self) -> None:
        check_choice("train_from", self.train_from, "cache", "audio")
        check_choice("kind", self.kind, *_FRAME_LENGTHS)
        check_range("trim_db", self.trim_db, 0, above=True)
        check_range("sample_rate", self.sample_rate, 4000, 96000)
        check_range("num_mel_bins", self.num_mel_bins, 4, 512)
        nyquist = self.sample_rate / 2
        check_range("high_freq", self.high_freq, -nyquist, nyquist, above=True)
        check_range("low_freq", self.low_freq, 0, self.high_freq + nyquist * (self.high_freq <= 0), below=True)
        if not self.mel_filters().any(1).all():
            raise SettingError("num_mel_bins", self.num_mel_bins, "lower, since some of its filters are empty")

    @property
    def frame_shift(self) -> float:
        """The seconds from one feature frame to the next."""
        return FRAME_SHIFT

    @property
    def frame_samples(self) -> int:
        return int(self.sample_rate * _FRAME_LENGTHS[self.kind])

    @property
    def fft_size(self) -> int:
        return 1 << (self.frame_samples - 1).bit_length()

    def mel_filters(self) -> Tensor:
        with warnings.catch_warnings(action="ignore"):
            band = self.low_freq, self.high_freq + self.sample_rate / 2 * (self.high_freq <= 0)
            if self.kind == "mlperf":
                places = self.fft_size // 2 + 1
                return melscale_fbanks(places, *band, self.num_mel_bins, self.sample_rate, "slaney", "slaney").T
            return get_mel_banks(self.num_mel_bins, self.fft_size, self.sample_rate, *band, 100.0, -500.0, 1.0)[0]


class Fbank(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, settings: FeatureSettings) -> None:
        super().__init__()
        self.shift, self.length = int(settings.sample_rate * FRAME_SHIFT), settings.frame_samples
        self.fft_size = settings.fft_size
        self.register_buffer("window", torch.hann_window(self.length, periodic=False) ** 0.85, persistent=False)
        self.register_buffer("filters", settings.mel_filters().T.contiguous(), persistent=False)

    def forward(self, audio: Tensor, samples: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Audio (B, N) and its lengths on the CPU -> features (B, T, bins) and their lengths. Nothing is random."""
        frames = (samples + self.shift // 2) // self.shift
        longest = int(frames.max())
        if longest == 0:
            return audio.new_zeros(len(audio), 0, self.filters.shape[1]), frames
        # Frames are centred, and each utterance is mirrored at its own ends (Kaldi's snip_edges=false).
        size = to_device(samples, audio.device).clamp(min=1)[:, None]
        first = self.shift // 2 - self.length // 2
        index = torch.arange(first, first + (longest - 1) * self.shift + self.length, device=audio.device) % (2 * size)
        x = audio.gather(1, torch.minimum(index, 2 * size - 1 - index)).unfold(1, self.length, self.shift)
        x = x - x.mean(2, keepdim=True)
        x = (x - PREEMPHASIS * torch.cat([x[..., :1], x[..., :-1]], 2)) * self.window
        spectrum = torch.fft.rfft(x, self.fft_size)[..., :-1]
        energy = (spectrum.real.square() + spectrum.imag.square()) @ self.filters
        return energy.clamp(min=torch.finfo(torch.float32).eps).log(), frames
