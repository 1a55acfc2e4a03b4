"""The parts that all streaming encoders share: a cache of past frames, and a mean that needs no future."""

import math

import torch
from torch import Tensor, nn

_FRAMES_AT_ONCE = 256  # the running mean's matrix has the square of this many entries
_SILENT_BELOW = math.log(torch.finfo(torch.float32).eps) + 0.01  # just above what the filter bank makes of zeros
_LEAST_WEIGHT = 1e-6


def after_past(past: Tensor, x: Tensor, advance: int) -> tuple[Tensor, Tensor]:
    """Return x (B, T, ...) behind the frames that precede it, and as many frames that precede x[:, advance]."""
    joined = torch.cat([past, x], 1)
    return joined, joined[:, advance : advance + past.shape[1]]


class RunningMean(nn.Module):
    """Subtracts from each frame the mean of the frames so far, in which older frames count less.

    A gain or a microphone's response adds a constant to each log-mel bin, which this removes from the first frame on.
    Frames of digital silence do not count, since they lie far below any room's noise.

    Args:
        frames: A frame's weight falls by a factor of e in this many frames.
        each_bin: Whether each bin has a mean of its own. If not, all share one, which removes only the gain.
    """

    weights: Tensor
    carried: Tensor

    def __init__(self, frames: int, each_bin: bool = True) -> None:
        super().__init__()
        self.frames = frames
        self.each_bin = each_bin
        frame = torch.arange(_FRAMES_AT_ONCE, dtype=torch.float64)
        self.register_buffer("weights", self._weights(frame).float(), persistent=False)
        self.register_buffer("carried", self._carried(frame).float(), persistent=False)

    def forward(self, features: Tensor, mask: Tensor, before: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the centred features (B, T, bins), and the sums (B, T, bins + 1) up to each frame.

        `before` (B, 1, bins + 1) holds the sums up to the frame that precedes these, if there is one.
        """
        silent_share = (features < _SILENT_BELOW).to(features.dtype).mean(2, keepdim=True)
        counts = mask * (silent_share < 0.5).to(features.dtype)
        sums = self._sums(torch.cat([features * counts, counts], 2), before)
        mean = sums[..., :-1] / sums[..., -1:].clamp(min=_LEAST_WEIGHT)
        if not self.each_bin:
            mean = mean.mean(2, keepdim=True)
        return (features - mean) * counts, sums

    def _weights(self, frame: Tensor) -> Tensor:
        """Return the weight that each of these frames gives to each of them."""
        ages = (frame[:, None] - frame).clamp(min=0)
        return (-ages / self.frames).exp().tril()

    def _carried(self, frame: Tensor) -> Tensor:
        """Return the weight that each of these frames gives to the sums that precede the first."""
        return (-(frame[:, None] + 1) / self.frames).exp()

    def _sums(self, x: Tensor, before: Tensor | None) -> Tensor:
        if torch.jit.is_tracing():  # an exported graph cannot loop over blocks
            frame = torch.arange(x.shape[1]).to(x.dtype)
            sums = self._weights(frame) @ x
            return sums if before is None else sums + self._carried(frame) * before
        parts = []
        with torch.autocast(x.device.type, enabled=False):
            for block in x.split(_FRAMES_AT_ONCE, 1):
                frames = block.shape[1]
                sums = self.weights[:frames, :frames] @ block
                if before is not None:
                    sums = sums + self.carried[:frames] * before
                parts.append(sums)
                before = sums[:, -1:]
        return torch.cat(parts, 1)
