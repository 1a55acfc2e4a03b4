"""Resampling in stock torch: each output sample gathers the input samples under its window, a chunk at a time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.ops.resample import LOBES, POINT

_CHUNK_SAMPLES = {"cpu": 2**14, "cuda": 2**21}  # of the output; each takes 2 × LOBES + 1 taps


def resample(audio: Tensor, plan: Tensor, out: Tensor) -> None:
    lengths, new_lengths, strides = plan[:, :, None].unbind(1)
    audio = audio.masked_fill(torch.arange(audio.shape[1], device=audio.device) >= lengths, 0)
    windows = F.pad(audio, (LOBES, LOBES + 1)).unfold(1, 2 * LOBES + 1, 1)  # one around each input sample
    taps = torch.arange(-LOBES, LOBES + 1, device=audio.device)
    signs = 1 - 2 * (taps % 2)
    rows = torch.arange(len(audio), device=audio.device)[:, None]

    step = max(1, _CHUNK_SAMPLES.get(audio.device.type, 2**21) // len(audio))
    for first in range(0, out.shape[1], step):
        sample = torch.arange(first, min(first + step, out.shape[1]), device=audio.device)
        position = sample * strides
        nearest = (position + (1 << (POINT - 1))) >> POINT
        offset = ((position - (nearest << POINT)).to(audio.dtype) + 0.5) * 0.5**POINT  # never 0
        distance = offset[..., None] - taps
        hann = distance.clamp(-LOBES, LOBES).mul_(math.pi / LOBES).cos_().add_(1)
        neighbours = windows[rows, nearest.clamp(max=audio.shape[1])]
        # sin(π × distance) is the same for all taps but for its sign.
        total = hann.mul_(signs).div_(distance).mul_(neighbours).sum(2)
        value = total * torch.sin(math.pi * offset) / (2 * math.pi)
        out[:, first : first + step] = value.masked_fill_(sample >= new_lengths, 0)
