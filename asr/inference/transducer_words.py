"""A transducer's words, with their times and confidences."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from asr.data.batch import Padded
from asr.features.fbank import FRAME_SHIFT
from asr.inference.decoding import check_finite
from asr.inference.pauses import runs
from asr.inference.transcript import Word
from asr.models.transducer import Transducer
from asr.scoring.transcripts import characters
from asr.search import DecodeSettings, search
from asr.search.fusion import Fusion
from asr.search.token_times import align_tokens
from asr.text.normalise import is_unspaced
from asr.text.units import WORD_START, Units

_REACH = 30  # frames by which a token may miss its word's sound
_CLOSURE = 15  # a pause of fewer frames may lie inside a word
_LONGEST_UNSPACED = 6  # more characters without a space are no single word, so each is timed


@dataclass(frozen=True)
class TransducerWords:
    model: Transducer
    units: Units
    settings: DecodeSettings
    fusion: Fusion | None

    def __call__(self, features: Padded, loudness: Sequence[NDArray]) -> Iterator[list[Word]]:
        enc, frames, _ = self.model.encode(features.values, features.lengths)
        check_finite(enc)
        found = search(self.model, enc, frames, self.settings, self.fusion)
        for row, count, tokens, loud in zip(enc, frames.tolist(), found, loudness, strict=True):
            if not (spelt := list(_spelling(self.units, tokens))):
                yield []
                continue
            places, chances = align_tokens(self.model, row[:count], tokens)
            moments = np.minimum((places + 0.5) * len(loud) / count, len(loud) - 1).astype(int)
            spans = word_spans([(moments[own[0]], moments[own[-1]]) for _, own, _ in spelt], loud)
            # A bare ▁ says when the word before has ended, not when this one begins, but it is part of this one.
            firsts = [0] + [own[-1] + 1 for _, own, _ in spelt]
            yield [
                Word(
                    text,
                    start * FRAME_SHIFT,
                    stop * FRAME_SHIFT,
                    math.prod(chances[min(first, own[0]) : own[-1] + 1].tolist()),
                    attached,
                )
                for (text, own, attached), (start, stop), first in zip(spelt, spans, firsts, strict=False)
            ]


def _spelling(units: Units, tokens: list[int]) -> Iterator[tuple[str, list[int], bool]]:
    """Each word of `units.decode(tokens)`, which token gave each of its letters, and whether it is attached."""
    owners = [index for index, token in enumerate(tokens) for _ in units.symbols[token]]
    for match in re.finditer(rf"[^\s{WORD_START}]+", "".join(units.symbols[token] for token in tokens)):
        start, is_phrase = match.start(), len(match[0]) > _LONGEST_UNSPACED and is_unspaced(match[0])
        for part in characters([match[0]]) if is_phrase else [match[0]]:
            yield part, owners[start : start + len(part)], start > match.start()
            start += len(part)


def word_spans(anchors: Sequence[tuple[int, int]], loudness: NDArray) -> list[tuple[int, int]]:
    """Each word's start and stop, from the frames of its first and last token.

    A token is emitted at one moment in or near its word. The word is the sound around those moments, up to a pause
    or to the quietest place on the way to its neighbour.
    """
    sound = np.flatnonzero(loudness > 0)
    moments = np.array(anchors).ravel()
    if len(sound):
        nearest = sound[np.abs(sound - moments[:, None]).argmin(1)]
        moments = np.maximum.accumulate(np.where(np.abs(nearest - moments) <= _REACH, nearest, moments))
    firsts, lasts = moments[::2].tolist(), moments[1::2].tolist()
    borders = [0, *(_border(loudness, a, b) for a, b in zip(lasts, firsts[1:], strict=False)), len(loudness)]
    spans = []
    for left, first, last, right in zip(borders, firsts, lasts, borders[1:], strict=False):
        start, stop = first - _extent(loudness[left:first][::-1]), last + 1 + _extent(loudness[last + 1 : right])
        spans.append((start, min(stop, right)))
    return spans


def _border(loudness: NDArray, last: int, first: int) -> int:
    between = loudness[last:first]
    if len(between) < 2:
        return first
    if len(pauses := runs(between[1:] <= 0)):
        return last + 1 + int(pauses[np.diff(pauses).argmax()].mean())
    return last + 1 + int(between[1:].argmin())


def _extent(loudness: NDArray) -> int:
    """How many of these frames the sound goes on for."""
    ends = [start for start, stop in runs(loudness <= 0).tolist() if stop - start >= _CLOSURE or stop == len(loudness)]
    return int(ends[0]) if ends else len(loudness)
