"""The features of MLPerf's RNN-T, which DALI computes there, for a whole batch on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.devices import padded_length
from asr.features.base import FrontEnd
from asr.features.fbank import PREEMPHASIS, FeatureSettings
from asr.ops.transfer import to_device

_DITHER = 1e-5
_FLOOR = 1e-20


class MlperfFbank(FrontEnd):
    """MLPerf's log-mel filter bank, normalised to mean 0 and variance 1 in each utterance.

    Args:
        settings: The sample rate and the mel filters.
        dither: The standard deviation of the noise that is added to the audio.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, settings: FeatureSettings, dither: float = _DITHER) -> None:
        super().__init__()
        self.shift = settings.shift_samples
        self.length = settings.frame_samples
        self.dither = dither
        # DALI samples its Hann window half a step off. Zeros up to the FFT's size save the FFT a copy.
        window = torch.hann_window(2 * self.length)[1::2]
        self.register_buffer("window", F.pad(window, (0, settings.fft_size - self.length)), persistent=False)
        self.register_buffer("filters", settings.mel_filters().T.contiguous(), persistent=False)

    def forward(self, audio: Tensor, samples: Tensor, seed: int | None = 0) -> tuple[Tensor, Tensor]:
        """Return the features (B, T, bins) of audio (B, N), which are 0 on padding, and their lengths."""
        frames = self.output_lengths(samples)
        longest = int(frames.max())
        if longest == 0:
            return audio.new_zeros(len(audio), 0, self.filters.shape[1]), frames
        device_samples = to_device(samples, audio.device)[:, None]
        if self.dither and seed is not None:
            generator = torch.Generator("cuda" if audio.is_cuda else "cpu").manual_seed(seed)
            audio = torch.empty_like(audio).normal_(0, self.dither, generator=generator).add_(audio)
        computed = padded_length(longest, audio.device)
        x = self._emphasise_and_mirror(audio, device_samples, spare=(computed - longest) * self.shift)
        x = x.unfold(1, len(self.window), self.shift)[:, :computed]
        energy = torch.fft.rfft(x * self.window).abs().square_() @ self.filters
        log_energy = energy[:, :longest].clamp_(min=_FLOOR).log_()
        return _normalise(log_energy, self.output_lengths(device_samples)), frames

    def output_lengths(self, samples: Tensor) -> Tensor:
        return (samples // self.shift + 1).masked_fill_(samples == 0, 0)

    def _emphasise_and_mirror(self, audio: Tensor, samples: Tensor, spare: int) -> Tensor:
        """Apply pre-emphasis, mirror half a window at each utterance's own ends, and append `spare` more zeros."""
        margin = self.length // 2
        batch, width = audio.shape
        padded = audio.new_zeros(batch, width + len(self.window) + spare)
        body = padded[:, margin : margin + width]
        torch.sub(audio[:, 1:], audio[:, :-1], alpha=PREEMPHASIS, out=body[:, 1:])
        body[:, 0] = (1 - PREEMPHASIS) * audio[:, 0]
        steps = torch.arange(self.length - margin, device=audio.device)
        before_start = (steps[:margin] - margin).expand(batch, -1)
        after_end = samples + steps
        outside = torch.cat([before_start, after_end], 1)
        period = (2 * samples - 2).clamp(min=1)
        mirrored = body.gather(1, torch.minimum(outside % period, -outside % period))
        return padded.scatter_(1, outside + margin, mirrored)


def _normalise(x: Tensor, frames: Tensor) -> Tensor:
    """Give each bin of each utterance mean 0 and variance 1. A constant bin becomes 0."""
    padding = (torch.arange(x.shape[1], device=x.device) >= frames)[..., None]
    count = frames.clamp(min=1)[..., None]
    x = (x - x[:, :1]).masked_fill_(padding, 0)  # so that a constant bin is exactly 0
    x.sub_(x.sum(1, keepdim=True) / count).masked_fill_(padding, 0)
    variance = x.square().sum(1, keepdim=True) / count
    return x.mul_(variance.clamp_(min=_FLOOR).rsqrt_())
