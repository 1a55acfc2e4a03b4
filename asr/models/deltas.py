"""Kaldi's two kinds of delta features, which a chain model without convolutions takes as its input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.functional import create_dct


class Deltas(nn.Module):
    """Appends the first and the second derivative over time to each frame.

    Args:
        bins: The number of log-mel values in each frame.
        cepstra: Whether the frames are turned into cepstra first.
        kind: `regression` for those of Kaldi's add-deltas, or `differences` for those of nnet3's delta layer.
    """

    dct: Tensor | None

    def __init__(self, bins: int, cepstra: bool, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("dct", create_dct(bins, bins, "ortho") if cepstra else None, persistent=False)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return (B, T, 3 × bins) for x (B, T, bins). Both x and `mask` (B, T, 1) are 0 in the padding."""
        if self.dct is not None:
            with torch.autocast(x.device.type, enabled=False):
                x = x @ self.dct
        first, second = _regression(x, mask) if self.kind == "regression" else _differences(x)
        return torch.cat([x, first, second], 2)


def _differences(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return x[t+1] - x[t-1] and x[t+2] - 2x[t] + x[t-2]. Frames beyond an utterance's ends are 0."""
    padded = F.pad(x, (0, 0, 2, 2))
    first = padded[:, 3:-1] - padded[:, 1:-3]
    second = padded[:, 4:] - 2 * x + padded[:, :-4]
    return first, second


def _regression(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope over ±2 frames, and the slope of that. Each utterance's first and last frame are repeated."""
    last_frames = mask.count_nonzero(1) - 1
    times = torch.arange(-4, x.shape[1] + 4, device=x.device)
    nearest_frames = torch.minimum(times, last_frames).clamp(min=0)
    first = _slope(x.take_along_dim(nearest_frames[:, :, None], 1))
    return first[:, 2:-2], _slope(first)


def _slope(x: Tensor) -> Tensor:
    """Return the slope of the least-squares line through each five frames in a row, which leaves four frames fewer."""
    return (x[:, 3:-1] - x[:, 1:-3] + 2 * (x[:, 4:] - x[:, :-4])) / 10
