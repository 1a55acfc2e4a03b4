"""Shallow fusion with an n-gram over letters, which helps to spell words that no text has shown."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numba
import numpy as np
from numpy.typing import NDArray

from asr.text import kneser_ney
from asr.text.ngrams import END, START, NgramModel
from asr.text.trie import ROOT, Trie, as_int, next_history, word_score
from asr.text.units import RESERVED, Units

_CACHED_SCORES = 2**22


def _spellings(units: Units) -> list[str]:
    """Return the letters of each token. The mark that starts a word is a letter, and blank and <unk> have none."""
    return [""] * len(RESERVED) + units.symbols[len(RESERVED) :]


def estimate_letter_model(texts: Iterable[str], units: Units, order: int) -> NgramModel:
    """Return an n-gram over the letters of the texts, as the units spell them. It knows every letter of the units."""
    spellings = _spellings(units)
    sentences = ([letter for token in units.encode(text) for letter in spellings[token]] for text in texts)
    return kneser_ney.estimate(sentences, order, "".join(spellings))


class LetterFusion:
    """Adds `weight` times a transcript's natural log-probability under `lm` to its score, and `bonus` for each letter.

    `lm` comes from `estimate_letter_model` with the same units. A context is the n-gram's node for the last letters.
    """

    def __init__(self, lm: NgramModel, units: Units, weight: float, bonus: float) -> None:
        spellings = _spellings(units)
        lengths = np.array([len(spelling) for spelling in spellings])
        self._trie = lm.trie
        self._end = lm.numbers[END]
        self._scale = weight * math.log(10)
        self._bonuses = bonus * lengths
        self._letters = np.array([lm.numbers[letter] for letter in "".join(spellings)], np.int64)
        self._token_starts = np.concatenate([[0], lengths.cumsum()])
        self._choices = lru_cache(max(64, _CACHED_SCORES // len(units)))(self._make_choices)
        self.start = next_history(lm.trie, ROOT, lm.numbers[START])

    def after(self, context: int, token: int) -> int:
        """Return the context that follows `context` when `token` is emitted."""
        _, next_contexts = self._choices(context)
        return int(next_contexts[token])

    def gains(self, context: int) -> NDArray:
        """Return what each token would add to the score in this context."""
        gains, _ = self._choices(context)
        return gains

    def ending(self, context: int) -> float:
        """Return what the end of the transcript adds to the score in this context."""
        return self._scale * word_score(self._trie, context, self._end)

    def _make_choices(self, context: int) -> tuple[NDArray, NDArray]:
        scores, next_contexts = _follow_tokens(self._trie, context, self._letters, self._token_starts)
        return self._scale * scores + self._bonuses, next_contexts


@numba.njit(cache=True, nogil=True)
def _follow_tokens(trie: Trie, history: int, letters: NDArray, token_starts: NDArray) -> tuple[NDArray, NDArray]:
    """Return, for each token, log10 of its letters' probability after `history`, and the history that they leave."""
    tokens = len(token_starts) - 1
    scores = np.zeros(tokens)
    histories = np.full(tokens, history, np.int64)
    for token in range(tokens):
        for letter in letters[token_starts[token] : token_starts[token + 1]]:
            scores[token] += word_score(trie, as_int(histories[token]), letter)
            histories[token] = next_history(trie, as_int(histories[token]), letter)
    return scores, histories
