"""Resampling as one matrix that weights every input sample for every output sample, for checking the kernels."""

import math

import torch
from torch import Tensor

from asr.ops.resample import LOBES


def resample(audio: Tensor, ratio: float) -> Tensor:
    """Return one utterance's audio made `ratio` times as long, in float64."""
    distance = torch.arange(math.ceil(len(audio) * ratio)).double()[:, None] / ratio - torch.arange(len(audio))
    hann = (1 + torch.cos(math.pi * distance / LOBES)) / 2
    window = hann.where(distance.abs() < LOBES, 0)
    return (distance.sinc() * window) @ audio.double()
