"""Finds the times and the confidences of words from the frames at which their tokens were emitted."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asr.audio.digital_silence import runs
from asr.inference.pauses import LOUDNESS_FRAME_SECONDS
from asr.inference.transcript import Word
from asr.models.transducer import Transducer
from asr.scoring.tokens import characters
from asr.search.token_times import align_tokens
from asr.text.scripts import is_unspaced
from asr.text.units import UNKNOWN, WORD_START, Units

_REACH = 30  # the loudness frames by which a token may miss its word's sound
_CLOSURE = 15  # a pause of fewer loudness frames may lie inside a word, as before a stop consonant
_LONGEST_UNSPACED = 6  # more characters without a space are no single word, so each of them is timed


def timed_words(model: Transducer, units: Units, encoded: Tensor, tokens: list[int], loudness: NDArray) -> list[Word]:
    """Return the words that `tokens` spell. `encoded` is the utterance's encoder output, of shape (frames, width)."""
    if not tokens:
        return []
    token_frames, probabilities = align_tokens(model, encoded, tokens)
    known = np.array(tokens) != UNKNOWN
    spoken = [token for token in tokens if token != UNKNOWN]
    return words_of_tokens(units, spoken, token_frames[known], probabilities[known], len(encoded), loudness)


def words_of_tokens(
    units: Units, tokens: list[int], token_frames: NDArray, probabilities: NDArray, frames: int, loudness: NDArray
) -> list[Word]:
    """Return the words that `tokens` spell, given each token's probability and its place among `frames` frames."""
    spelt = list(_spelling(units, tokens))
    if not spelt:
        return []
    moments = np.minimum((token_frames + 0.5) * len(loudness) / frames, len(loudness) - 1).astype(int)
    spans = word_spans([(moments[owners[0]], moments[owners[-1]]) for _, owners, _ in spelt], loudness)
    words = []
    after_previous_word = 0
    for (text, owners, attached), (start, stop) in zip(spelt, spans, strict=True):
        # A bare ▁ says when the word before has ended, not when this one begins, but it is part of this one.
        first_token = min(after_previous_word, owners[0])
        after_previous_word = owners[-1] + 1
        confidence = math.prod(probabilities[first_token:after_previous_word].tolist())
        words.append(Word(text, start * LOUDNESS_FRAME_SECONDS, stop * LOUDNESS_FRAME_SECONDS, confidence, attached))
    return words


def _spelling(units: Units, tokens: list[int]) -> Iterator[tuple[str, list[int], bool]]:
    """Yield each word, the index of the token that gave each of its letters, and whether no space precedes it."""
    owners = [index for index, token in enumerate(tokens) for _ in units.symbols[token]]
    for match in re.finditer(rf"[^\s{WORD_START}]+", "".join(units.symbols[token] for token in tokens)):
        is_phrase = len(match[0]) > _LONGEST_UNSPACED and is_unspaced(match[0])
        start = match.start()
        for part in characters([match[0]]) if is_phrase else [match[0]]:
            yield part, owners[start : start + len(part)], start > match.start()
            start += len(part)


def word_spans(anchors: Sequence[tuple[int, int]], loudness: NDArray) -> list[tuple[int, int]]:
    """Return each word's start and stop, given the loudness frames at which its first and last token were emitted.

    A token is emitted at one moment in or near its word. The word is the sound around those moments, up to a pause
    or to the quietest place on the way to its neighbour.
    """
    sound = np.flatnonzero(loudness > 0)
    moments = np.array(anchors).ravel()
    if len(sound):
        nearest = sound[np.abs(sound - moments[:, None]).argmin(1)]
        moments = np.maximum.accumulate(np.where(np.abs(nearest - moments) <= _REACH, nearest, moments))
    firsts = moments[::2].tolist()
    lasts = moments[1::2].tolist()
    between_words = [_border(loudness, last, first) for last, first in zip(lasts, firsts[1:], strict=False)]
    borders = [0, *between_words, len(loudness)]
    spans = []
    for left, first, last, right in zip(borders, firsts, lasts, borders[1:], strict=False):
        start = first - _extent(loudness[left:first][::-1])
        stop = last + 1 + _extent(loudness[last + 1 : right])
        spans.append((start, min(stop, right)))
    return spans


def _border(loudness: NDArray, last: int, first: int) -> int:
    """Return the frame that parts two words: the middle of the longest pause between them, or else the quietest."""
    between = loudness[last:first]
    if len(between) < 2:
        return first
    pauses = runs(between[1:] <= 0)
    if len(pauses):
        return last + 1 + int(pauses[np.diff(pauses).argmax()].mean())
    return last + 1 + int(between[1:].argmin())


def _extent(loudness: NDArray) -> int:
    """Return the number of frames before the first pause that ends a word."""
    ends = [start for start, stop in runs(loudness <= 0).tolist() if stop - start >= _CLOSURE or stop == len(loudness)]
    return int(ends[0]) if ends else len(loudness)
