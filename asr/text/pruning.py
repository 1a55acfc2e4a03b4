"""Makes an n-gram model smaller by relative entropy (Stolcke, 1998)."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from asr.text.ngrams import END, START, NgramModel
from asr.text.trie import Trie, as_int, word_score

_TINY = 1e-7  # the least probability that a history leaves for backing off, since float32 cannot tell less from none
_LN_10 = math.log(10)


def prune(model: NgramModel, size: int) -> NgramModel:
    """Return the model with all of its words, and at most `size` longer n-grams: those whose loss would cost most."""
    if sum(model.sizes[1:]) <= size:
        return model
    worth = _worth(model.trie, model.numbers[START], model.numbers[END])
    longer = worth[model.nodes(2).start :]
    best_dropped = np.partition(longer, len(longer) - size - 1)[len(longer) - size - 1]
    pruned = model.subset(worth > best_dropped)
    backoff = pruned.trie.backoff.copy()
    read_only = backoff.view()
    read_only.flags.writeable = False
    trie = pruned.trie._replace(backoff=read_only)
    _normalise(trie, backoff)
    return NgramModel(pruned.vocabulary, pruned.sizes, trie)


@numba.njit(cache=True, nogil=True)
def _left_over(trie: Trie, history: int, lower: NDArray) -> tuple[float, float]:
    """Return the probability of the words that `history` has no n-gram for, after it and after its suffix.

    `lower` is filled with the probability after the suffix of each word that it has one for.
    """
    here = 1.0
    below = 1.0
    for place, node in enumerate(range(trie.first_child[history], trie.first_child[history + 1])):
        lower[place] = math.exp(_LN_10 * word_score(trie, as_int(trie.suffix[history]), as_int(trie.word[node])))
        here -= math.exp(_LN_10 * trie.score[node])
        below -= lower[place]
    return max(here, _TINY), max(below, _TINY)


@numba.njit(cache=True, nogil=True)
def _worth(trie: Trie, start: int, end: int) -> NDArray:
    """Return the relative entropy that dropping each n-gram would cost, or that of a longer one which needs it."""
    histories = len(trie.backoff)
    words = trie.first_child[1] - 1
    worth = np.full(len(trie.word), np.inf, np.float32)
    chance = np.empty(histories, np.float32)  # of meeting each history in a text
    for word in range(words):
        chance[word + 1] = math.exp(_LN_10 * trie.score[1 + (end if word == start else word)])
    lower = np.empty(words)
    for history in range(1, histories):
        here, below = _left_over(trie, history, lower)
        for place, node in enumerate(range(trie.first_child[history], trie.first_child[history + 1])):
            probability = math.exp(_LN_10 * trie.score[node])
            new_backoff = (here + probability) / (below + lower[place])
            own_change = probability * math.log(probability / (new_backoff * lower[place] + 1e-300))
            worth[node] = chance[history] * (own_change + here * math.log(here / below / new_backoff))
            if node < histories:
                chance[node] = chance[history] * probability
    for history in range(histories - 1, 0, -1):
        for node in range(trie.first_child[history], trie.first_child[history + 1]):
            worth[history] = max(worth[history], worth[node])
    return worth


@numba.njit(cache=True, nogil=True)
def _normalise(trie: Trie, backoff: NDArray) -> None:
    """Set `backoff`, a writable view of the trie's own array, so that each history's probabilities sum to 1."""
    lower = np.empty(trie.first_child[1] - 1)
    for history in range(1, len(backoff)):
        here, below = _left_over(trie, history, lower)
        backoff[history] = math.log10(here / below)
