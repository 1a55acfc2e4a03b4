"""Every output sample against every input sample."""

import math

import torch
from torch import Tensor

from asr.ops.resample import LOBES


def resample(audio: Tensor, ratio: float) -> Tensor:
    distance = torch.arange(math.ceil(len(audio) * ratio)).double()[:, None] / ratio - torch.arange(len(audio))
    window = (1 + torch.cos(math.pi * distance / LOBES)) / 2 * (distance.abs() < LOBES)
    return (distance.sinc() * window) @ audio.double()
