"""Audio of any length, read and resampled a block at a time."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

_ZEROS, _ROLLOFF = 6, 0.99  # torchaudio's filter, which training resamples with


def resampled(blocks: Iterable[NDArray], rate: int, new_rate: int) -> Iterator[NDArray]:
    """The samples that resampling the whole recording at once would give."""
    if rate == new_rate:
        yield from blocks
        return
    from scipy.signal import resample_poly  # takes a second to import

    up, down = new_rate // math.gcd(rate, new_rate), rate // math.gcd(rate, new_rate)
    cutoff = _ROLLOFF / max(up, down)
    times = cutoff * np.arange(-(half := int(_ZEROS / cutoff)), half + 1)
    taps = cutoff * np.sinc(times) * np.cos(times * np.pi / (2 * _ZEROS)) ** 2
    # Each `down` samples give `up` new ones, so blocks overlap by whole such periods.
    overlap = math.ceil((half / up + 1) / down)
    held, given = np.zeros(0, np.float32), 0  # `given` periods of `held` are only there as context
    for block in blocks:
        held = np.concatenate([held, block])
        if (ready := len(held) // down - overlap) > max(given, overlap):
            yield resample_poly(held, up, down, window=taps)[given * up : ready * up].astype(np.float32)
            held, given = held[(ready - overlap) * down :], overlap
    if len(held):
        yield resample_poly(held, up, down, window=taps)[given * up :].astype(np.float32)
