"""Gives audio back the pause at an end that a noise gate or an editor has replaced by digital silence.

A model has heard a short pause before and after every utterance, and without one it often misses the first word. So
some of the silence becomes room tone: noise with the level and the spectrum of the audio's quietest moment.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

ENOUGH_SECONDS = 0.10  # an end that has this much of its own pause is left as it is
MENDED_SECONDS = 0.15  # any other is lengthened to this
SOUND_SHARE = 0.35  # sound lies at least this share of the way from the quietest moment to the loudest, in decibels
RISE_DB = 10.0  # and at least this far above the quietest
SOUND_SECONDS = 0.060  # and lasts this long, since a click or a smack of the lips is part of a pause
_FRAME_SECONDS = 0.020
_NEAR_SECONDS = 3  # an end is judged by this much of the audio


def with_room_tone(samples: NDArray, sample_rate: int, before: int, after: int) -> tuple[NDArray, int]:
    """Return audio with room tone at each end that lacks a pause, and the number of samples that now precede it.

    `before` and `after` are the samples of digital silence that were cut off its ends. No more than those are added.
    """
    lead = _tone_before(samples, sample_rate, before)
    tail = _tone_before(samples[::-1], sample_rate, after)
    if not len(lead) and not len(tail):
        return samples, 0
    return np.concatenate([lead, samples, tail]), len(lead)


def _tone_before(samples: NDArray, sample_rate: int, most: int) -> NDArray:
    """Return the room tone that the start of the audio lacks, which is at most `most` samples."""
    size = round(_FRAME_SECONDS * sample_rate)
    near = samples[: _NEAR_SECONDS * sample_rate]
    sound_frames = round(SOUND_SECONDS / _FRAME_SECONDS)
    if not most or len(near) < sound_frames * size:
        return samples[:0]
    frames = near[: len(near) // size * size].reshape(-1, size).astype(np.float64)
    levels = 10 * np.log10(np.diff(frames).var(1).clip(1e-20))  # differences keep hum from hiding speech
    is_loud = levels > levels.min() + max(RISE_DB, SOUND_SHARE * np.ptp(levels))
    is_sound = sliding_window_view(is_loud, sound_frames).all(axis=1)
    pause = size * int(is_sound.argmax())
    if not is_sound.any() or pause >= ENOUGH_SECONDS * sample_rate:
        return samples[:0]
    tone = _noise_like(frames[levels.argmin()], min(most, round(MENDED_SECONDS * sample_rate) - pause))
    if samples.dtype == np.int16:
        tone = tone.round().clip(-(2**15), 2**15 - 1)
    return tone.astype(samples.dtype)


def _noise_like(frame: NDArray, length: int) -> NDArray:
    """Return noise with a frame's offset, power and spectrum. It is the same at every call."""
    window = np.hanning(len(frame))
    taps = (frame - frame.mean()) * window / np.linalg.norm(window)
    white = np.random.RandomState(0).standard_normal(length + len(frame) - 1)  # whose stream numpy never changes
    return np.convolve(white, taps, "valid") + frame.mean()
