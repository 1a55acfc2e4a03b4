"""The resampler of training and transcription: a windowed sinc filter, torchaudio's default."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torchaudio
from numpy.typing import NDArray
from torch import Tensor

_ZERO_CROSSINGS = 6  # of the sinc on each side
_ROLLOFF = 0.99  # the cutoff, as a fraction of the lower Nyquist frequency
_MAX_KERNEL_ENTRIES = 10**6


def resample(audio: Tensor, sample_rate: int, new_sample_rate: int) -> Tensor:
    """Resample one channel of floats, on the CPU."""
    if sample_rate == new_sample_rate or not len(audio):
        return audio
    up, down = ratio(sample_rate, new_sample_rate)
    if up * down <= _MAX_KERNEL_ENTRIES:
        return torchaudio.functional.resample(audio, down, up, _ZERO_CROSSINGS, _ROLLOFF)
    # torchaudio holds the filter in a dense matrix of up × down entries, which takes gigabytes between sample rates
    # such as 22,051 and 16,000 Hz. SciPy applies the same filter without the zeros.
    from scipy.signal import resample_poly  # takes a second to import

    return torch.from_numpy(resample_poly(audio.numpy(), up, down, window=filter_taps(up, down))).to(audio.dtype)


def filter_taps(up: int, down: int) -> NDArray:
    """Return the low-pass filter for a signal that is upsampled by `up`. Its middle tap is at time 0."""
    cutoff = _ROLLOFF / max(up, down)
    half_width = _half_width(up, down)
    times = cutoff * np.arange(-half_width, half_width + 1)
    hann_window = np.cos(times * np.pi / (2 * _ZERO_CROSSINGS)) ** 2
    return cutoff * np.sinc(times) * hann_window


def resampled(blocks: Iterable[NDArray], sample_rate: int, new_sample_rate: int) -> Iterator[NDArray]:
    """Resample a recording of any length a block at a time, giving what `resample` gives for all of it at once."""
    if sample_rate == new_sample_rate:
        yield from blocks
        return

    def resample_array(samples: NDArray) -> NDArray:
        # In float64, so that rounding does not make the samples depend on where the blocks end.
        return resample(torch.from_numpy(samples).double(), sample_rate, new_sample_rate).float().numpy()

    # A period of `down` samples becomes `up` new ones. The filter reaches `margin` periods to each side.
    up, down = ratio(sample_rate, new_sample_rate)
    margin = math.ceil((_half_width(up, down) / up + 1) / down)
    pending = np.zeros(0, np.float32)
    periods_done = 0  # at the start of `pending`, where they are kept only for the filter to reach back into
    for block in blocks:
        pending = np.concatenate([pending, block])
        periods_ready = len(pending) // down - margin
        if periods_ready > margin:
            yield resample_array(pending)[periods_done * up : periods_ready * up]
            pending = pending[(periods_ready - margin) * down :]
            periods_done = margin
    if len(pending):
        yield resample_array(pending)[periods_done * up :]


def ratio(sample_rate: int, new_sample_rate: int) -> tuple[int, int]:
    """Return the smallest factors by which to upsample and then downsample."""
    divisor = math.gcd(sample_rate, new_sample_rate)
    return new_sample_rate // divisor, sample_rate // divisor


def _half_width(up: int, down: int) -> int:
    """Return how far the filter reaches to each side, in samples of the upsampled signal."""
    return int(_ZERO_CROSSINGS * max(up, down) / _ROLLOFF)
