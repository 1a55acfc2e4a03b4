"""Interpolated, modified Kneser-Ney smoothing (Chen and Goodman, 1998), computed on arrays."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asr.text.ngrams import END, NEVER, START, Level, NgramModel, sort_vocabulary

_DEFAULT_DISCOUNTS = (0.5, 1.0, 1.5)  # KenLM's, for text too small or too regular to estimate discounts from
_NONE = -1


class NumberedText(NamedTuple):
    """Sentences as one array of word numbers, each from its <s> to its </s>. The vocabulary is sorted."""

    vocabulary: list[str]
    words: NDArray

    @classmethod
    def of(cls, sentences: Iterable[Sequence[str]], vocabulary: Iterable[str] = ()) -> "NumberedText":
        """Number the words of the sentences, and those of `vocabulary`."""
        return cls([END, START], np.zeros(0, np.intc)).extended(sentences, vocabulary)

    def extended(self, sentences: Iterable[Sequence[str]], vocabulary: Iterable[str] = ()) -> "NumberedText":
        """Return this text with more sentences, and with the words of `vocabulary`."""
        numbers = defaultdict(itertools.count(len(self.vocabulary)).__next__, zip(self.vocabulary, itertools.count()))
        words = array("i", self.words.tobytes())
        for sentence in sentences:
            words.append(numbers[START])
            words.extend(map(numbers.__getitem__, sentence))
            words.append(numbers[END])
        all_words, new_numbers = sort_vocabulary(list(dict.fromkeys([*numbers, *vocabulary])))
        return NumberedText(all_words, new_numbers[np.frombuffer(words, np.intc)])

    @property
    def start(self) -> int:
        """The number of <s>."""
        return self.vocabulary.index(START)

    def counts(self) -> NDArray:
        """Return how often each word of the vocabulary occurs."""
        return np.bincount(self.words, minlength=len(self.vocabulary))


class _Counted(NamedTuple):
    """The different n-grams of one order, sorted as in a `Level`."""

    history: NDArray
    word: NDArray
    suffix: NDArray  # the place of the n-gram without its first word, in the order below
    seen: NDArray  # its count


def discounts(counts: ArrayLike) -> tuple[float, ...]:
    """Estimate the discounts for n-grams that were seen once, twice, and three times or more."""
    seen = [int(np.count_nonzero(np.equal(counts, k))) for k in range(5)]
    if not all(seen[1:]):
        return _DEFAULT_DISCOUNTS
    y = seen[1] / (seen[1] + 2 * seen[2])
    found = tuple(k - (k + 1) * y * seen[k + 1] / seen[k] for k in (1, 2, 3))
    return found if min(found) > 0 else _DEFAULT_DISCOUNTS


def estimate(sentences: Iterable[Sequence[str]], order: int, vocabulary: Iterable[str] = ()) -> NgramModel:
    """Estimate an n-gram model. Words of `vocabulary` that the sentences lack get the probability of an unseen word."""
    return estimate_numbered(NumberedText.of(sentences, vocabulary), order)


def estimate_numbered(text: NumberedText, order: int) -> NgramModel:
    """Estimate an n-gram model over the whole vocabulary of `text`."""
    counted = _adjusted_counts(text, order)
    lower = np.array([1 / (len(text.vocabulary) - 1)])  # <s> is never predicted
    levels: list[Level] = []
    while counted:
        history, word, suffix, count = counted.pop(0)
        discount = np.array([0.0, *discounts(count)])[np.minimum(count, 3)]
        totals = np.bincount(history, count, len(lower))
        set_aside = np.bincount(history, discount, len(lower))
        backoff = np.divide(set_aside, totals, out=np.ones(len(lower)), where=totals > 0)
        probability = (count - discount) / totals[history]
        probability += backoff[history] * lower[suffix]
        if levels:
            levels[-1].backoff[:] = np.log10(backoff)
        levels.append(Level(history, word, np.log10(probability).astype(np.float32), np.zeros(len(word), np.float32)))
        lower = probability
    levels[0].score[text.start] = NEVER
    return NgramModel.of_levels(text.vocabulary, levels)


def _adjusted_counts(text: NumberedText, order: int) -> list[_Counted]:
    """Count the n-grams of each order as Kneser-Ney does.

    At the highest order, and at the start of a sentence, these are plain counts. Any other n-gram counts once for each
    different word that precedes it.
    """
    size = len(text.vocabulary)
    zeros = np.zeros(size, np.int32)
    counted = [_Counted(zeros, np.arange(size), zeros, text.counts())]
    counted[0].seen[text.start] = 0
    ending_here = text.words
    for _ in range(1, order):
        longer, ending_here = _count_longer(text, ending_here)
        shorter = counted[-1]
        different_words_before = np.bincount(longer.suffix, minlength=len(shorter.seen))
        np.copyto(shorter.seen, different_words_before, where=different_words_before > 0)
        counted.append(longer)
    return counted


def _count_longer(text: NumberedText, shorter: NDArray) -> tuple[_Counted, NDArray]:
    """Count the n-grams that are one word longer.

    `shorter` has, for each word of the text, the place of the n-gram that ends there, or `_NONE` if its sentence
    has too few words before it. The same is returned for the longer n-grams.
    """
    size = len(text.vocabulary)
    ends = 1 + np.flatnonzero((shorter[:-1] != _NONE) & (text.words[1:] != text.start)).astype(np.int32)
    keys = shorter[ends - 1].astype(np.int64) * size + text.words[ends]
    ends = ends[keys.argsort()]
    keys.sort()
    is_new = np.diff(keys, prepend=_NONE) != 0
    longer = np.full(len(shorter), _NONE, np.int32)
    longer[ends] = is_new.cumsum(dtype=np.int32) - 1
    examples = ends[is_new]
    counts = np.diff(np.flatnonzero(is_new), append=len(keys)).astype(np.int32)
    return _Counted(shorter[examples - 1], text.words[examples], shorter[examples], counts), longer
