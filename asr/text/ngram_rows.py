"""Turns lists of n-grams, as an ARPA file has them, into a model."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.text.ngrams import Level, NgramModel
from asr.text.trie import ABSENT, text_scores


class Rows(NamedTuple):
    """The n-grams of one order. `words` has the shape (n-grams, order), and holds the words' numbers."""

    words: NDArray
    score: NDArray
    backoff: NDArray

    def take(self, places: NDArray) -> "Rows":
        return Rows(*(column[places] for column in self))


def distinct(rows: Rows, vocabulary_size: int) -> Rows:
    """Sort the n-grams by their words. Of one that is listed several times, keep the last."""
    keys = np.zeros(len(rows.words), np.int64)
    for column in rows.words.T:
        if keys.max(initial=0) >= 2**62 // (vocabulary_size + 1):
            keys = np.unique(keys, return_inverse=True)[1]  # the same order in smaller numbers
        keys *= vocabulary_size
        keys += column
    if (keys[1:] > keys[:-1]).all():
        return rows
    order = keys.argsort(kind="stable")
    keys = keys[order]
    return rows.take(order[np.diff(keys, append=-1) != 0])


def model_of_rows(vocabulary: list[str], orders: list[Rows]) -> NgramModel:
    """Put a model together from the `distinct` n-grams of each order. The list is emptied, to free its memory.

    Histories that pruning has removed are added, since an n-gram can be reached only through its history.
    """
    size = len(vocabulary)
    levels: list[Level] = []
    while len(levels) < len(orders):
        rows = orders[len(levels)]
        history = _find(levels, rows.words[:, :-1], size)
        if (history >= 0).all():
            levels.append(Level(history, rows.words[:, -1], rows.score, rows.backoff))
            continue
        missing = np.unique(rows.words[history < 0, :-1], axis=0)
        added = Rows(missing, _backed_off(vocabulary, levels, missing), np.zeros(len(missing), np.float32))
        levels.pop()
        joined = Rows(*map(np.concatenate, zip(orders[len(levels)], added, strict=True)))
        orders[len(levels)] = distinct(joined, size)
    levels = [level._replace(word=level.word.copy()) for level in levels]
    orders.clear()
    return NgramModel.of_levels(vocabulary, levels)


def _find(levels: list[Level], ngrams: NDArray, vocabulary_size: int) -> NDArray:
    """Return the place of each of these sorted n-grams in the last level, or -1."""
    places = np.zeros(len(ngrams), np.int32)
    for level, words in zip(levels, ngrams.T, strict=True):
        keys = np.append(level.history.astype(np.int64) * vocabulary_size + level.word, np.iinfo(np.int64).max)
        wanted = places.astype(np.int64) * vocabulary_size + words
        places = np.searchsorted(keys, wanted).astype(np.int32)
        places[keys[places] != wanted] = -1
    return places


def _backed_off(vocabulary: list[str], levels: list[Level], ngrams: NDArray) -> NDArray:
    """Return log10 of the probability of each n-gram's last word, under the model that `levels` make."""
    text = np.insert(ngrams, 0, ABSENT, axis=1)
    trie = NgramModel.of_levels(vocabulary, levels).trie
    return text_scores(trie, text.ravel().astype(np.int64), ABSENT).reshape(text.shape)[:, -1].astype(np.float32)
