"""Cuts a recording, as it is read, into pieces like the utterances that the model was trained on.

The models remove each utterance's mean and have never heard two speakers in one, so longer pieces cost accuracy.
All lengths in frames refer to the loudness frames of `asr.inference.pauses`, which last 10 ms.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.audio.digital_silence import Seams, runs
from asr.inference.pauses import SILENT_DB, STRONG, ZEROS_DB, frame_samples, levels, loudness

_MARGIN = 40  # the frames of pause that are kept on each side of a piece
_SHORTEST_PAUSE = 5  # from this many frames on, a pause can take a cut
_NEUTRAL_PAUSE = 25  # a cut in a pause of this many frames costs nothing; longer pauses are rewarded
_CERTAIN_PAUSE = 100  # a pause of this many frames is always cut
_SHORTEST_SOUND = 5  # fewer frames are a click
_CLEAR_DB = 2.0  # a fainter sound is noise that has just reached the threshold
_LOOK_AHEAD = 300  # the frames that must be read beyond a piece before its cuts are final

# Where the typical utterance is a single word, the margin and the neutral pause shrink to these shares of it.
_MARGIN_SHARE = 0.16
_NEUTRAL_SHARE = 0.25

# A piece costs the squared log of its length over the typical length. These costs are on the same scale.
_PAUSE_WEIGHT = 3.0  # multiplies the log of a pause's length over the neutral length
_SOUND_COST = 20.0  # of a cut where there is no pause
_CERTAIN = -math.inf  # marks a cut that must be made


class Lengths(NamedTuple):
    """The lengths that pieces should have, in seconds.

    Attributes:
        typical: The length that the cuts aim at.
        longest: A recording up to this length is not cut, and no piece is longer.
    """

    typical: float
    longest: float


class Piece(NamedTuple):
    """A stretch of a recording. `start` is the index of its first sample in the recording."""

    start: int
    samples: NDArray


class _Gap(NamedTuple):
    """A place to cut. The piece before it ends at the frame `start`, and the next begins at the frame `stop`."""

    start: int
    stop: int
    cost: float


class _Timeline(NamedTuple):
    """The level of each frame of a stretch, with silent frames put back where digital silence was taken out."""

    level: NDArray
    is_put_back: NDArray

    @classmethod
    def of(cls, stretch: Piece, sample_rate: int, seams: Seams) -> "_Timeline":
        level = levels(stretch.samples, sample_rate)
        silences = silences_in(stretch, sample_rate, seams)
        places = [frame for frame, length in silences for _ in range(min(length, _CERTAIN_PAUSE))]
        return cls(np.insert(level, places, ZEROS_DB), np.insert(np.zeros(len(level), bool), places, True))

    def without_silence(self, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Turn spans of these frames into spans of the stretch's own frames, and drop those that have none."""
        own_before = np.append(0, np.cumsum(~self.is_put_back)).tolist()
        return [(own_before[start], own_before[stop]) for start, stop in spans if own_before[start] < own_before[stop]]


def silences_in(piece: Piece, sample_rate: int, seams: Seams) -> list[tuple[int, int]]:
    """Return the frame before which each digital silence inside a piece lay, and its length in frames."""
    size = frame_samples(sample_rate)
    found = []
    for place, seconds in seams.between(piece.start / sample_rate, (piece.start + len(piece.samples)) / sample_rate):
        frame = round((place * sample_rate - piece.start) / size)
        if 0 < frame < len(piece.samples) // size:
            found.append((frame, round(seconds * sample_rate / size)))
    return found


def cut(blocks: Iterable[NDArray], sample_rate: int, lengths: Lengths, seams: Seams | None = None) -> Iterator[Piece]:
    """Yield the pieces that hold sound, in order. They do not depend on the sizes of the blocks.

    `seams` says where digital silence has been taken out of the blocks. It still counts as a pause to cut in.
    """
    seams = Seams() if seams is None else seams
    size = frame_samples(sample_rate)
    typical = lengths.typical * sample_rate / size
    longest = max(4 * _MARGIN, int(lengths.longest * sample_rate / size))
    window = (4 * longest + 4 * _LOOK_AHEAD) * size
    held = np.zeros(0, np.float32)
    offset = 0  # of the held samples in the recording
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > window:
            timeline = _Timeline.of(Piece(offset, held[:window]), sample_rate, seams)
            spans = timeline.without_silence(_spans(timeline.level, typical, longest))
            # Cuts near the window's end may be better placed once more has been read.
            horizon = window // size - longest - _LOOK_AHEAD
            settled = [span for span in spans if span[1] <= horizon]
            for start, stop in settled:
                yield Piece(offset + start * size, held[start * size : stop * size].copy())
            done = size * min([horizon, *(start for start, _ in spans[len(settled) :])])
            held = held[done:]
            offset += done
    timeline = _Timeline.of(Piece(offset, held), sample_rate, seams)
    level = timeline.level
    if not offset and len(held) <= lengths.longest * sample_rate:
        # With the mean removed, steady noise looks like nothing that a model has heard, and it makes words up.
        if (level > SILENT_DB).any() and (len(level) < _CERTAIN_PAUSE or (loudness(level) > 0).any()):
            yield Piece(0, held)
    elif len(level):
        for start, stop in timeline.without_silence(_spans(level, typical, longest)):
            yield Piece(offset + start * size, held[start * size : stop * size])


def _spans(level: NDArray, typical: float, longest: int) -> list[tuple[int, int]]:
    """Return the frames of each piece under the cheapest cuts, which dynamic programming over the gaps finds.

    Cuts in long pauses are cheap, and so are pieces of about the typical length.
    """
    gaps = _gaps(level, typical)
    costs = [0.0] + [math.inf] * (len(gaps) - 1)
    previous_cut = [0] * len(gaps)
    for end in range(1, len(gaps)):
        for begin in range(end - 1, -1, -1):
            length = gaps[end].start - gaps[begin].stop
            if length > longest and begin < end - 1:
                break
            cost = costs[begin] + math.log(max(1, length) / typical) ** 2
            if cost < costs[end]:
                costs[end] = cost
                previous_cut[end] = begin
            if gaps[begin].cost == _CERTAIN:
                break
        if gaps[end].cost != _CERTAIN:
            costs[end] += gaps[end].cost
    spans = []
    end = len(gaps) - 1
    while end > 0:
        spans.append((gaps[previous_cut[end]].stop, gaps[end].start))
        end = previous_cut[end]
    return spans[::-1]


def _gaps(level: NDArray, typical: float) -> list[_Gap]:
    """Return the places where a cut is possible, in order, with one at each end. Without sound there are none."""
    loud = loudness(level)
    sounds = [
        (start, stop)
        for start, stop in runs(loud > 0).tolist()
        if stop - start >= _SHORTEST_SOUND and loud[start:stop].max() >= _CLEAR_DB
    ]
    if not sounds:
        return []
    silent = level <= SILENT_DB
    widest_margin = int(min(_MARGIN, _MARGIN_SHARE * typical))
    neutral = min(_NEUTRAL_PAUSE, _NEUTRAL_SHARE * typical)

    def margin(silent_outwards: NDArray) -> int:
        # A margin ends at digital silence, whose features are far from any room's and would drag the mean along.
        return int(np.append(silent_outwards[:widest_margin], True).argmax())

    first_sound = sounds[0][0]
    gaps = [_Gap(0, first_sound - margin(silent[:first_sound][::-1]), _CERTAIN)]
    pauses = [(start, stop) for (_, start), (stop, _) in pairwise(sounds)]
    for (start, stop), length in zip(pauses, _pause_lengths(pauses, loudness(level, STRONG)), strict=True):
        if length >= _SHORTEST_PAUSE:
            middle = (start + stop) // 2
            cost = _CERTAIN if stop - start >= _CERTAIN_PAUSE else -_PAUSE_WEIGHT * math.log(length / neutral)
            gaps.append(_Gap(start + margin(silent[start:middle]), stop - margin(silent[middle:stop][::-1]), cost))
    end_of_sound = sounds[-1][1]
    gaps.append(_Gap(end_of_sound + margin(silent[end_of_sound:]), len(level), _CERTAIN))
    # A stretch without any pause must be cut somewhere too, so its quietest moments are costly gaps.
    for left, right in pairwise(gaps[:]):
        for first in range(left.stop + _MARGIN, right.start - 2 * _MARGIN, _MARGIN):
            quietest = first + int(level[first : first + _MARGIN].argmin())
            gaps.append(_Gap(quietest, quietest, _SOUND_COST + loud[quietest] / 10))
    return sorted(gaps)


def _pause_lengths(pauses: list[tuple[int, int]], strong: NDArray) -> list[int]:
    """Return the length with which each pause counts.

    Of the pauses between the same two strong sounds, the longest counts as that whole stretch. A breath or a louder
    room makes no worse a place to cut, though it is kept in case it is speech.
    """
    lengths = [stop - start for start, stop in pauses]
    stretches = runs(strong <= 0)
    middles = np.array([(start + stop) // 2 for start, stop in pauses])
    for (start, stop), (first, end) in zip(stretches.tolist(), np.searchsorted(middles, stretches), strict=True):
        if first < end:
            longest = max(range(first, end), key=lengths.__getitem__)
            lengths[longest] = max(lengths[longest], stop - start)
    return lengths
