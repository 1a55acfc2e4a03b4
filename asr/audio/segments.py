"""Reading one utterance's samples from an audio file."""

from typing import Protocol

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.audio.digital_silence import without_silence
from asr.audio.members import openable
from asr.audio.resampling import resample
from asr.audio.sndfile import TOLERANCE_SECONDS
from asr.errors import UserError

# An MP3 frame draws on the bits of earlier ones, so the first samples after a seek are wrong and are dropped.
_MP3_LEAD_SAMPLES = 10_000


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
    """Scale int16 samples to floats in [-1, 1]. Floats are returned as they are."""
    return audio * 2.0**-15 if audio.dtype == torch.int16 else audio


def read_audio(utterance: Segment, sample_rate: int, compact: bool = False, cut_silence: bool = False) -> Tensor:
    """Read an utterance's samples as floats in [-1, 1], resampled to `sample_rate`.

    With `compact`, they are returned as int16 if that loses nothing. With `cut_silence`, digital silence is left out.
    """
    samples, file_sample_rate = _read_samples(utterance, sample_rate if compact else None)
    if cut_silence:  # before resampling, which would blur its edges
        samples = without_silence(samples, file_sample_rate)
    return resample(torch.from_numpy(samples), file_sample_rate, sample_rate)


def has_digital_silence(utterance: Segment) -> bool:
    """Tell whether `cut_silence` makes a difference to an utterance."""
    samples, sample_rate = _read_samples(utterance, None)
    return without_silence(samples, sample_rate) is not samples


def _read_samples(utterance: Segment, compact_rate: int | None) -> tuple[NDArray, int]:
    """Return an utterance's samples and their sample rate. Those of a 16-bit file at `compact_rate` are int16."""
    where = f"{utterance.audio} (utterance '{utterance.id}')"
    try:
        with soundfile.SoundFile(openable(utterance.audio)) as file:
            file_sample_rate = file.samplerate
            first = round(utterance.start * file_sample_rate)
            count = round(utterance.duration * file_sample_rate)
            lead = min(first, _MP3_LEAD_SAMPLES) if file.format == "MP3" else 0
            if first:
                file.seek(first - lead)
            dtype = "int16" if file.subtype == "PCM_16" and file_sample_rate == compact_rate else "float32"
            samples = file.read(lead + count, dtype, always_2d=True)[lead:, utterance.channel]
    except soundfile.LibsndfileError as error:
        raise UserError(f"{where} cannot be read: {error.error_string} Restore the file.") from None
    seconds = len(samples) / file_sample_rate
    if seconds < utterance.duration - TOLERANCE_SECONDS:
        raise UserError(f"{where} ends after {seconds:.2f} of {utterance.duration:.2f} s. Restore the file.")
    if dtype == "float32" and not np.isfinite(samples).all():
        raise UserError(f"{where} holds samples that are not finite. Restore the file.")
    return np.ascontiguousarray(samples), file_sample_rate
