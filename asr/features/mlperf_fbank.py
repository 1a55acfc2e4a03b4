"""The features of MLPerf's RNN-T, which DALI computes there, for a whole batch on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr.features.fbank import FRAME_SHIFT, PREEMPHASIS, FeatureSettings
from asr.ops.transfer import to_device

_DITHER = 1e-5
_FLOOR = 1e-20


class MlperfFbank(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, settings: FeatureSettings, dither: float = _DITHER) -> None:
        super().__init__()
        self.shift, self.length, self.dither = int(settings.sample_rate * FRAME_SHIFT), settings.frame_samples, dither
        # DALI samples its Hann window half a step off. Zeros up to the FFT's size save the FFT a copy.
        window = torch.hann_window(2 * self.length)[1::2]
        self.register_buffer("window", F.pad(window, (0, settings.fft_size - self.length)), persistent=False)
        self.register_buffer("filters", settings.mel_filters().T.contiguous(), persistent=False)

    def forward(self, audio: Tensor, samples: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Audio (B, N) and its lengths on the CPU -> features (B, T, bins), 0 on padding, and their lengths."""
        frames = (samples // self.shift + 1) * (samples > 0)
        if (longest := int(frames.max())) == 0:
            return audio.new_zeros(len(audio), 0, self.filters.shape[1]), frames
        size, count = to_device(torch.stack([samples, frames]), audio.device)[..., None]
        if self.dither:
            generator = torch.Generator("cuda" if audio.is_cuda else "cpu").manual_seed(seed)
            audio = torch.empty_like(audio).normal_(0, self.dither, generator=generator).add_(audio)
        x = self._emphasised(audio, size).unfold(1, len(self.window), self.shift)[:, :longest]
        energy = torch.fft.rfft(x * self.window).abs().square_() @ self.filters
        return _normalised(energy.clamp_(min=_FLOOR).log_(), count), frames

    def _emphasised(self, audio: Tensor, size: Tensor) -> Tensor:
        """After pre-emphasis, with half a frame mirrored at each utterance's own ends."""
        margin, width = self.length // 2, audio.shape[1]
        padded = audio.new_zeros(len(audio), width + len(self.window))
        body = padded[:, margin : margin + width]
        torch.sub(audio[:, 1:], audio[:, :-1], alpha=PREEMPHASIS, out=body[:, 1:])
        body[:, 0] = (1 - PREEMPHASIS) * audio[:, 0]
        steps = torch.arange(self.length - margin, device=audio.device)
        places = torch.cat([(steps[:margin] - margin).expand(len(audio), -1), size + steps], 1)
        period = (2 * size - 2).clamp(min=1)
        mirrored = body.gather(1, torch.minimum(places % period, -places % period))
        return padded.scatter_(1, places + margin, mirrored)


def _normalised(x: Tensor, frames: Tensor) -> Tensor:
    """Mean 0 and variance 1 in each bin of each utterance; a constant bin becomes 0."""
    padding = (torch.arange(x.shape[1], device=x.device) >= frames)[..., None]
    count = frames.clamp(min=1)[..., None]
    x = (x - x[:, :1]).masked_fill_(padding, 0)  # so that a constant bin is exactly 0
    x.sub_(x.sum(1, keepdim=True) / count).masked_fill_(padding, 0)
    return x.mul_((x.square().sum(1, keepdim=True) / count).clamp_(min=_FLOOR).rsqrt_())
