"""Resamples each row of a batch by a ratio of its own, with a Hann-windowed sinc."""

import torch
from torch import Tensor

from asr.ops import kernels
from asr.ops.transfer import to_device

LOBES = 16  # of the sinc, on each side
POINT = 32  # positions are fixed-point numbers with this many binary places; float32 would be off by 0.03 samples


def resampling_plan(lengths: Tensor, ratios: Tensor) -> Tensor:
    """Return (B, 3): each row's old length, its new length, and the fixed-point step from one sample to the next."""
    new_lengths = (lengths * ratios.double()).ceil().long()
    steps = (2**POINT / ratios.double()).round().long()
    return torch.stack([lengths, new_lengths, steps], 1)


def resample(audio: Tensor, lengths: Tensor, ratios: Tensor) -> tuple[Tensor, Tensor]:
    """Make each row of audio (B, N) `ratios` (B) times as long, and return the result with its lengths.

    `lengths` and `ratios` are on the CPU.
    The sinc keeps the input's bandwidth, as DALI's does: where a ratio is below 1, the top of the band folds back.
    """
    plan = resampling_plan(lengths, ratios)
    new_lengths = plan[:, 1].contiguous()
    out = audio.new_empty(len(audio), int(new_lengths.max()))
    if out.numel():
        body = kernels.body("resample", __name__, audio.device, batch=len(audio), samples=audio.shape[1])
        with torch.cuda.device_of(audio):
            body.resample(audio.contiguous(), to_device(plan, audio.device), out)
    return out, new_lengths
