"""Reading audio."""

import math
from typing import Protocol

import numpy as np
import soundfile
import torch
import torchaudio
from torch import Tensor

from asr.errors import UserError

_TOLERANCE = 0.01  # seconds by which a file may end before its manifest says
_MP3_LEAD = 10_000  # samples: a frame draws on the bits of earlier ones, so the first after a seek are wrong
_LARGEST_KERNEL = 10**6  # torchaudio's takes gigabytes between rates such as 22,051 and 16,000


class Segment(Protocol):
    """A stretch of one channel of an audio file, such as an utterance. Times are in seconds."""

    @property
    def id(self) -> str: ...
    @property
    def audio(self) -> str: ...
    @property
    def start(self) -> float: ...
    @property
    def duration(self) -> float: ...
    @property
    def channel(self) -> int: ...


def as_float(audio: Tensor) -> Tensor:
    return audio * 2.0**-15 if audio.dtype == torch.int16 else audio


def read_audio(utterance: Segment, sample_rate: int, compact: bool = False) -> Tensor:
    """The utterance's samples, in [-1, 1] and at `sample_rate`. With `compact`, as int16 where that loses nothing."""
    where = f"{utterance.audio} (utterance '{utterance.id}')"
    try:
        with soundfile.SoundFile(utterance.audio) as file:
            rate = file.samplerate
            first = round(utterance.start * rate)
            lead = min(first, _MP3_LEAD) if file.format == "MP3" else 0
            if first:
                file.seek(first - lead)
            kind = "int16" if compact and file.subtype == "PCM_16" and rate == sample_rate else "float32"
            samples = file.read(lead + round(utterance.duration * rate), kind, always_2d=True)[lead:, utterance.channel]
    except soundfile.LibsndfileError as error:
        raise UserError(f"{where} cannot be read: {error.error_string} Restore the file.") from None
    if len(samples) / rate < utterance.duration - _TOLERANCE:
        raise UserError(
            f"{where} ends after {len(samples) / rate:.2f} of {utterance.duration:.2f} s. Restore the file."
        )
    if kind == "float32" and not np.isfinite(samples).all():
        raise UserError(f"{where} holds samples that are not finite. Restore the file.")
    audio = torch.from_numpy(np.ascontiguousarray(samples))
    return _resample(audio, rate, sample_rate) if len(audio) and rate != sample_rate else audio


def _resample(audio: Tensor, rate: int, target: int) -> Tensor:
    if rate * target // math.gcd(rate, target) ** 2 <= _LARGEST_KERNEL:
        return torchaudio.functional.resample(audio, rate, target)
    from scipy.signal import resample_poly  # takes most of a second to import

    return torch.from_numpy(resample_poly(audio.numpy(), target, rate))
