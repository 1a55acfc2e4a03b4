"""Finds how likely a word that has only been begun is, from all the words that it may become."""

import math
from functools import lru_cache

import numba
import numpy as np
from numpy.typing import NDArray

from asr.text.ngrams import NgramModel
from asr.text.trie import ROOT, Trie, as_int, lower_bound, word_score

_LN_10 = math.log(10)
_END_OF_TEXT = 0


class Lookahead:
    """Sums an n-gram's probabilities over the words that begin in given ways.

    The vocabulary is sorted, so those words are one range of it, and of each history's n-grams.

    Args:
        lm: The n-gram.
        endings: The texts that may be added to a beginning.
        cached_rows: The number of results that are remembered.
    """

    def __init__(self, lm: NgramModel, endings: list[str], cached_rows: int) -> None:
        self._trie = lm.trie
        self._words = _code_points(lm.vocabulary)
        self._endings = _code_points(endings)
        self._unigram_sums = np.append(0.0, (10.0 ** lm.trie.score[lm.nodes(1)].astype(float)).cumsum())
        self._ranges = lru_cache(cached_rows)(self._find_ranges)
        self.probabilities = lru_cache(cached_rows)(self._probabilities)

    def _find_ranges(self, beginning: str) -> NDArray:
        return _ranges(*self._words, _code_points([beginning])[0], *self._endings)

    def _probabilities(self, history: int, beginning: str) -> NDArray:
        """Return, for each ending, the probability that the word after `history` starts with `beginning` and it."""
        ranges = self._ranges(beginning)
        if history == ROOT:
            return np.asarray(self._unigram_sums[ranges[1]] - self._unigram_sums[ranges[0]])
        shorter = self.probabilities(int(self._trie.suffix[history]), beginning)
        return _sums(self._trie, history, ranges, shorter)


def _code_points(texts: list[str]) -> tuple[NDArray, NDArray]:
    """Return the letters of all texts, each followed by `_END_OF_TEXT`, and the place where each text starts."""
    joined = "".join(text + chr(_END_OF_TEXT) for text in texts).encode("utf-32-le", "surrogatepass")
    return np.frombuffer(joined, "<i4"), np.cumsum([0, *(len(text) + 1 for text in texts[:-1])])


@numba.njit(cache=True, nogil=True)
def _narrow(letters: NDArray, starts: NDArray, low: int, high: int, depth: int, text: NDArray) -> tuple[int, int]:
    """Of the words from `low` to `high`, which share `depth` letters, return those that go on with `text`."""
    for letter in text:
        if letter == _END_OF_TEXT or low == high:
            break
        low = _first_from(letters, starts, low, high, depth, as_int(letter))
        high = _first_from(letters, starts, low, high, depth, as_int(letter) + 1)
        depth += 1
    return low, high


@numba.njit(cache=True, nogil=True)
def _first_from(letters: NDArray, starts: NDArray, low: int, high: int, depth: int, letter: int) -> int:
    """Return the first word from `low` to `high` that has `letter` or a later one at `depth`."""
    while low < high:
        middle = (low + high) // 2
        if letters[starts[middle] + depth] < letter:
            low = middle + 1
        else:
            high = middle
    return low


@numba.njit(cache=True, nogil=True)
def _ranges(letters: NDArray, starts: NDArray, beginning: NDArray, endings: NDArray, ending_starts: NDArray) -> NDArray:
    """Return the first and the stop of the words that start with `beginning` and each ending, as two rows."""
    zero = as_int(0)
    low, high = _narrow(letters, starts, zero, len(starts), zero, beginning)
    ranges = np.empty((2, len(ending_starts)), np.int32)
    for place, start in enumerate(ending_starts):
        ranges[0, place], ranges[1, place] = _narrow(letters, starts, low, high, len(beginning) - 1, endings[start:])
    return ranges


@numba.njit(cache=True, nogil=True)
def _sums(trie: Trie, history: int, ranges: NDArray, shorter: NDArray) -> NDArray:
    """Return the probability of each range of words after `history`, given that after its suffix in `shorter`."""
    lowest = len(trie.word)
    highest = 0
    for place in range(len(shorter)):
        if ranges[0, place] < ranges[1, place]:
            lowest = min(lowest, ranges[0, place])
            highest = max(highest, ranges[1, place])
    stop = as_int(trie.first_child[history + 1])
    first = lower_bound(trie.word, as_int(trie.first_child[history]), stop, lowest)
    stop = lower_bound(trie.word, first, stop, highest)
    backoff = math.exp(_LN_10 * trie.backoff[history])
    gains = np.zeros(stop - first + 1)  # what the history's own n-grams add to backing off, summed up
    for node in range(first, stop):
        backed_off = backoff * math.exp(
            _LN_10 * word_score(trie, as_int(trie.suffix[history]), as_int(trie.word[node]))
        )
        gains[node - first + 1] = gains[node - first] + math.exp(_LN_10 * trie.score[node]) - backed_off
    sums = np.empty(len(shorter))
    for place in range(len(shorter)):
        low = lower_bound(trie.word, first, stop, ranges[0, place])
        high = lower_bound(trie.word, low, stop, ranges[1, place])
        sums[place] = max(0.0, backoff * shorter[place] + gains[high - first] - gains[low - first])
    return sums
