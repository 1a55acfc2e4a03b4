"""Finds digital silence and cuts it out, of an utterance or of a recording as it is read.

Digital silence is what an editor, a synthesiser or a noise gate leaves, and no microphone records. Its log-mel values
lie far below those of any room, so it would drag the mean that the models subtract from an utterance's features.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from asr.audio.room_tone import with_room_tone

_STEP = 2.0**-15  # from one 16-bit value to the next
_CONSTANT_SECONDS = 0.010  # AN4's longest run of equal samples lasts under 1 ms
_CONSTANT_PEAK = 0.01  # A-law and GSM have no zero, and store silence as a small constant. Clipping is no silence.
_FAINT_SECONDS = 0.050
_FAINT_PEAK = 1.5 * _STEP  # what dither and lossy codecs make of zeros
_FAINT_MARGIN_SECONDS = 0.002  # is kept at each end of a faint stretch, since speech passes through such values too
_SHORTEST_SOUND_SECONDS = 0.025  # less would not fill the window of one feature frame
_GLANCES = 8  # the samples that a quick look takes from the shortest silence
_STRAY_SHARE = 1 / 3  # a smaller part of a word that lies beyond a silence may be an error of its timing


def runs(mask: NDArray) -> NDArray:
    """Return the start and the stop of each run of true values, as an array of shape (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def find_silence(samples: NDArray, sample_rate: int) -> NDArray:
    """Return whether each sample is digital silence. The samples are floats from -1 to 1, or int16."""
    silent = np.zeros(len(samples), bool)
    shortest = max(2, round(_CONSTANT_SECONDS * sample_rate))
    # Most audio has none, which a few of its samples show.
    glance = _as_float(samples[:: max(1, shortest // _GLANCES)])
    if not len(_long_runs(np.abs(np.diff(glance)) <= 2 * _FAINT_PEAK, min(shortest, _GLANCES) - 1)):
        return silent
    samples = _as_float(samples)
    size = np.abs(samples)
    repeats = (samples[1:] == samples[:-1]) & (size[1:] <= _CONSTANT_PEAK)
    for start, stop in _long_runs(repeats, shortest - 1):
        silent[start : stop + 1] = True
    margin = round(_FAINT_MARGIN_SECONDS * sample_rate)
    for start, stop in _long_runs(size <= _FAINT_PEAK, round(_FAINT_SECONDS * sample_rate)):
        first = start + margin if start > 0 else 0
        end = stop - margin if stop < len(samples) else stop
        silent[first:end] = True
    return silent


def _as_float(samples: NDArray) -> NDArray:
    return samples * np.float32(_STEP) if samples.dtype == np.int16 else samples


def _long_runs(mask: NDArray, shortest: int) -> NDArray:
    found = runs(mask)
    return found[found[:, 1] - found[:, 0] >= shortest]


def without_silence(samples: NDArray, sample_rate: int) -> NDArray:
    """Return an utterance without its digital silence, and with room tone at an end that this leaves without a pause.

    One that has no silence, or next to nothing else, is returned itself.
    """
    silent = find_silence(samples, sample_rate)
    if not silent.any():
        return samples
    sound = samples[~silent]
    if len(sound) < _SHORTEST_SOUND_SECONDS * sample_rate:
        return samples
    return with_room_tone(sound, sample_rate, int(silent.argmin()), int(silent[::-1].argmin()))[0]


class Seams:
    """The places at which silence has been cut out of a recording. They lead from times in what is left to real ones.

    All times are in seconds.
    """

    def __init__(self) -> None:
        self._places: list[float] = []  # in the audio that is left
        self._totals = [0.0]  # the silence before the first seam, and up to and including each

    def __len__(self) -> int:
        return len(self._places)

    def add(self, place: float, seconds: float) -> None:
        """Record a silence that lies after all earlier ones, or that prolongs the last."""
        if self._places and self._places[-1] == place:
            self._totals[-1] += seconds
        else:
            self._places.append(place)
            self._totals.append(self._totals[-1] + seconds)

    def between(self, start: float, end: float) -> list[tuple[float, float]]:
        """Return the place and the length of each silence that lay after `start` and before `end`."""
        inside = range(bisect_right(self._places, start), bisect_left(self._places, end))
        return [(self._places[index], self._totals[index + 1] - self._totals[index]) for index in inside]

    def real_span(self, start: float, end: float) -> tuple[float, float]:
        """Return the times in the recording of a word that has these times in what is left.

        A word is timed only to a few frames. So where a small part of it lies beyond a silence that is longer than
        that part, the part is left out.
        """
        silences = self.between(start, end)
        borders = [start, *(place for place, _ in silences), end]
        longest_part = max(pairwise(borders), key=lambda part: part[1] - part[0])
        stray = _STRAY_SHARE * (end - start)
        first, last = start, end
        for place, seconds in silences:
            if place <= longest_part[0] and place - start < min(stray, seconds):
                first = place
            if place >= longest_part[1] and end - place < min(stray, seconds):
                last = min(last, place)
        real_start = first + self._totals[bisect_right(self._places, first)]
        real_end = last + self._totals[bisect_left(self._places, last)]
        return real_start, max(real_start, real_end)


def cut_silence(blocks: Iterable[NDArray], sample_rate: int, seams: Seams) -> Iterator[NDArray]:
    """Yield a recording without its digital silence, in blocks. Each seam is added to `seams` as it is passed."""
    kept = 0
    for samples, silent in _judged(blocks, sample_rate):
        removed = 0
        for start, stop in runs(silent).tolist():
            seams.add((kept + start - removed) / sample_rate, (stop - start) / sample_rate)
            removed += stop - start
        kept += len(samples) - removed
        yield samples[~silent]


def _judged(blocks: Iterable[NDArray], sample_rate: int) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield samples with what `find_silence` would say of them if it saw the whole recording."""
    reach = round((_FAINT_SECONDS + _FAINT_MARGIN_SECONDS) * sample_rate) + 1  # no further sample has a say
    pending = np.zeros(0, np.float32)
    done = 0  # samples at the start of `pending`, which are kept only to judge the next ones
    for block in blocks:
        pending = np.concatenate([pending, block])
        ready = len(pending) - reach
        if ready > reach:
            yield pending[done:ready], find_silence(pending, sample_rate)[done:ready]
            pending = pending[ready - reach :]
            done = reach
    yield pending[done:], find_silence(pending, sample_rate)[done:]
