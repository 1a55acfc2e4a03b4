"""Resamples live audio, which cannot wait for a whole period of two sample rates, as a file's blocks can."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from asr.audio.resampling import filter_taps, ratio

_PRODUCTS_AT_ONCE = 2**18


class LiveResampler:
    """Gives what `resample` gives for the whole audio, each sample as soon as the filter has all of its inputs.

    Args:
        sample_rate: The rate of the samples that are given.
        new_sample_rate: The rate of the samples that are returned.
    """

    def __init__(self, sample_rate: int, new_sample_rate: int) -> None:
        self._up, self._down = ratio(sample_rate, new_sample_rate)
        taps = self._up * filter_taps(self._up, self._down) if self._up != self._down else np.ones(1)
        self._half_width = len(taps) // 2
        # Row p has the taps that meet real samples, oldest first, if the filter ends p upsampled steps after one.
        self._phases = np.pad(taps, (0, -len(taps) % self._up)).reshape(-1, self._up).T[:, ::-1]
        self._width = self._phases.shape[1]
        self._inputs = np.zeros(self._width - 1, np.float32)  # the latest ones; the audio is preceded by zeros
        self._received = 0
        self._returned = 0

    def accept(self, samples: NDArray) -> NDArray:
        """Take more float32 samples, and return the new ones that they complete."""
        if self._up == self._down:
            return samples
        self._inputs = np.concatenate([self._inputs, samples])
        self._received += len(samples)
        complete = max(0, self._outputs_before(self._received * self._up - self._half_width))
        size = max(1, _PRODUCTS_AT_ONCE // self._width)
        starts = range(self._returned, complete, size)
        outputs = [self._outputs(np.arange(start, min(start + size, complete))) for start in starts]
        self._returned = complete
        self._inputs = self._inputs[-self._width :]
        return np.concatenate([np.zeros(0, np.float32), *outputs])

    def finish(self) -> NDArray:
        """Return the last samples, for which the audio is followed by zeros."""
        if self._up == self._down:
            return np.zeros(0, np.float32)
        missing = self._outputs_before(self._received * self._up) - self._returned
        return self.accept(np.zeros(self._width, np.float32))[:missing]

    def _outputs_before(self, upsampled_time: int) -> int:
        return -(-upsampled_time // self._down)

    def _outputs(self, numbers: NDArray) -> NDArray:
        last_inputs, phases = np.divmod(numbers * self._down + self._half_width, self._up)
        windows = sliding_window_view(self._inputs, self._width)
        from_the_end = last_inputs - self._received
        return (windows[from_the_end] * self._phases[phases]).sum(1).astype(np.float32)
