"""The arrays that hold an n-gram model, and the compiled look-ups in them."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numpy.typing import NDArray

ROOT = 0
ABSENT = -1
# numba compiles a function again for each width of integer, and for each constant, that it is called with.
as_int = cast(Callable[[Any], int], np.int64)


class Trie(NamedTuple):
    """A node is an n-gram, and its children are the n-grams that extend it by one word.

    Node 0 is the empty history, and node `1 + word` is a 1-gram. The longer n-grams follow, order by order, sorted by
    their parent and then by their last word. The nodes below the highest order are histories, and only those have an
    entry in the last three arrays. So an n-gram takes 8 bytes at the highest order, and 20 below it.
    """

    word: NDArray  # the last word
    score: NDArray  # log10 of that word's probability after the others
    backoff: NDArray  # log10 of the back-off weight
    suffix: NDArray  # the longest history that this one ends with
    first_child: NDArray  # with one more entry, at which the last history's children end


DTYPES = Trie(*map(np.dtype, ("<i4", "<f4", "<f4", "<i4", "<i4")))  # type: ignore[arg-type]


@numba.njit(cache=True, nogil=True, inline="always")
def lower_bound(words: NDArray, low: int, high: int, word: int) -> int:
    """Return the first place from `low` to `high` whose word is at least `word`."""
    while low < high:
        middle = (low + high) // 2
        if words[middle] < word:
            low = middle + 1
        else:
            high = middle
    return low


@numba.njit(cache=True, nogil=True)
def child(trie: Trie, history: int, word: int) -> int:
    """Return the n-gram that extends `history` by `word`, or `ABSENT`."""
    if history == ROOT:
        return word + 1
    stop = as_int(trie.first_child[history + 1])
    found = lower_bound(trie.word, as_int(trie.first_child[history]), stop, word)
    return found if found < stop and trie.word[found] == word else ABSENT


@numba.njit(cache=True, nogil=True)
def word_score(trie: Trie, history: int, word: int) -> float:
    """Return log10 P(word | history), backing off as needed."""
    backoff = 0.0
    found = child(trie, history, word)
    while found == ABSENT:
        backoff += trie.backoff[history]
        history = as_int(trie.suffix[history])
        found = child(trie, history, word)
    return backoff + trie.score[found]


@numba.njit(cache=True, nogil=True)
def next_history(trie: Trie, history: int, word: int) -> int:
    """Return the longest history that the words of `history`, followed by `word`, end with."""
    while True:
        found = child(trie, history, word)
        if ABSENT < found < len(trie.backoff):
            return found
        if history == ROOT:
            return ROOT
        history = as_int(trie.suffix[history])


@numba.njit(cache=True, nogil=True)
def word_scores(trie: Trie, history: int, words: NDArray) -> NDArray:
    """Return `word_score` for each of the words."""
    scores = np.empty(len(words))
    for place, word in enumerate(words):
        scores[place] = word_score(trie, history, word)
    return scores


@numba.njit(cache=True, nogil=True)
def link_suffixes(trie: Trie, suffix: NDArray) -> None:
    """Fill in `suffix`, which is a writable view of the trie's own array."""
    for history in range(1, len(suffix)):
        for node in range(trie.first_child[history], min(trie.first_child[history + 1], len(suffix))):
            suffix[node] = next_history(trie, as_int(suffix[history]), as_int(trie.word[node]))


@numba.njit(cache=True, nogil=True)
def text_scores(trie: Trie, words: NDArray, start: int) -> NDArray:
    """Return log10 of each word's probability after those before it.

    Each `start` begins a sentence, and scores 0. It is the number of <s>, or `ABSENT` to begin with no history.
    """
    scores = np.zeros(len(words))
    history = as_int(ROOT)
    for place, word in enumerate(words):
        if word == start:
            history = ROOT
        else:
            scores[place] = word_score(trie, history, word)
        if word != ABSENT:
            history = next_history(trie, history, word)
    return scores
