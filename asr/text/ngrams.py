"""Back-off n-gram models, held in a few arrays that can be mapped from a file."""

import itertools
import json
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.errors import UserError
from asr.files import atomic, check_format
from asr.integrity import DamagedFile
from asr.text.trie import ABSENT, DTYPES, Trie, link_suffixes, text_scores

START = "<s>"
END = "</s>"
UNKNOWN_WORD = "<unk>"
NEVER = -99.0  # how ARPA files write log 0
MAX_NGRAMS = 200_000_000  # the default of lm.max_ngrams, which OpenSLR 11's 4-gram is within
MOST_NGRAMS = 2**31 - 2  # nodes are numbered in 32 bits

_FORMAT = 1
_ALIGNMENT = 64


def sentence_words(text: str) -> list[str]:
    """Return the words of a sentence, without the <s> and </s> that some transcripts are written with."""
    words = text.split()
    return [word for word in words if word not in (START, END)] if START in text or END in text else words


class Level(NamedTuple):
    """The n-grams of one order, sorted by their history and then by their last word.

    Attributes:
        history: The place of each n-gram's history in the level below. It is 0 for a 1-gram.
        word: The number of the last word.
        score: log10 of the probability.
        backoff: log10 of the back-off weight.
    """

    history: NDArray
    word: NDArray
    score: NDArray
    backoff: NDArray


def sort_vocabulary(words: Sequence[str]) -> tuple[list[str], NDArray]:
    """Return the words in the order of a model's vocabulary, and the new number of each."""
    order = sorted(range(len(words)), key=words.__getitem__)
    return [words[place] for place in order], np.argsort(order).astype(np.int32)


@dataclass(frozen=True, eq=False)
class NgramModel:
    """A back-off n-gram language model.

    Attributes:
        vocabulary: The word of each number, with <s> and </s>. It is sorted.
        sizes: The number of n-grams of each order, 1-grams first.
        trie: The n-grams. Its arrays are read-only, so that mapped and built models share their compiled code.
    """

    vocabulary: list[str]
    sizes: list[int]
    trie: Trie

    @classmethod
    def of_levels(cls, vocabulary: list[str], levels: Sequence[Level]) -> "NgramModel":
        """Put a model together. The first level has a 1-gram for each word of `vocabulary`, in that order."""

        def joined(parts: Iterable[NDArray], dtype: NDArray) -> NDArray:
            return np.concatenate([np.zeros(1, dtype), *parts], dtype=dtype, casting="unsafe")

        sizes = [len(level.word) for level in levels]
        children = (
            np.bincount(level.history, minlength=size) for level, size in zip(levels, [1, *sizes], strict=False)
        )
        first_child = 1 + joined(children, DTYPES.first_child).cumsum(dtype=DTYPES.first_child)
        suffix = np.zeros(len(first_child) - 1, DTYPES.suffix)
        trie = Trie(
            word=joined((level.word for level in levels), DTYPES.word),
            score=joined((level.score for level in levels), DTYPES.score),
            backoff=joined((level.backoff for level in levels[:-1]), DTYPES.backoff),
            suffix=suffix.view(),
            first_child=first_child,
        )
        for array in trie:
            array.flags.writeable = False
        link_suffixes(trie, suffix)
        return cls(vocabulary, sizes, trie)

    @property
    def order(self) -> int:
        return len(self.sizes)

    @cached_property
    def words(self) -> list[str]:
        """The vocabulary without <s> and </s>."""
        return [word for word in self.vocabulary if word not in (START, END)]

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The number of each word of the vocabulary."""
        return {word: number for number, word in enumerate(self.vocabulary)}

    @cached_property
    def unknown_word(self) -> str | None:
        """The model's spelling of <unk>, if it has that word and gives it a probability."""
        spellings = (word for word in self.words if word.lower() == UNKNOWN_WORD)
        return next((word for word in spellings if self.log10((), word) > NEVER), None)

    @cached_property
    def rarest_score(self) -> float:
        """log10 of the probability of the rarest word that has any."""
        scores = self.trie.score[self.nodes(1)][[self.numbers[word] for word in self.words]]
        return float(scores[scores > NEVER].min(initial=0.0))

    def nodes(self, n: int) -> slice:
        """Return the range of the trie's nodes that are n-grams. For 0, that is the root."""
        bounds = [0, *itertools.accumulate([1, *self.sizes])]
        return slice(bounds[n], bounds[n + 1])

    def level(self, n: int, keep: NDArray | None = None) -> Level:
        """Return the n-grams of one order, or those among them that the mask `keep` chooses."""
        nodes = self.nodes(n)
        below = self.nodes(n - 1)
        places = np.arange(self.sizes[n - 1], dtype=np.int32) if keep is None else np.flatnonzero(keep)
        history = np.searchsorted(self.trie.first_child[below], nodes.start + places, "right") - 1
        backoff = self.trie.backoff[nodes][places] if n < self.order else np.zeros(len(places), DTYPES.backoff)
        return Level(history, self.trie.word[nodes][places], self.trie.score[nodes][places], backoff)

    def log10(self, history: Sequence[str], word: str) -> float:
        """Return log10 P(word | history), backing off as needed. A word without a 1-gram gives minus infinity."""
        known = list(itertools.takewhile(self.numbers.__contains__, reversed([*history, word])))
        if not known:
            return -math.inf
        numbers = np.array([self.numbers[each] for each in reversed(known)])
        return float(text_scores(self.trie, numbers, ABSENT)[-1])

    def perplexity(self, sentences: Iterable[Sequence[str]]) -> float:
        """Return the perplexity over the words and the sentences' ends. The model needs <unk> if it lacks a word."""
        words = (word for sentence in sentences for word in (START, *sentence, END))
        numbers = np.array([self.numbers[word if word in self.numbers else str(self.unknown_word)] for word in words])
        start = self.numbers[START]
        return float(10 ** -text_scores(self.trie, numbers, start)[numbers != start].mean())

    def subset(self, keep: NDArray) -> "NgramModel":
        """Return the model with the nodes that the mask `keep` chooses. Each one's history and words must be too."""
        kept_words = keep[self.nodes(1)]
        new_numbers = kept_words.cumsum() - 1
        new_places = np.zeros(1, np.int32)
        levels = []
        for n in range(1, self.order + 1):
            kept = keep[self.nodes(n)]
            level = self.level(n, kept)
            levels.append(level._replace(history=new_places[level.history], word=new_numbers[level.word]))
            new_places = kept.cumsum(dtype=np.int32) - 1
        return NgramModel.of_levels(list(itertools.compress(self.vocabulary, kept_words)), levels)

    def restricted(self, words: Container[str]) -> "NgramModel":
        """Return the model without the n-grams that hold a word outside `words`, or a misplaced <s> or </s>."""
        is_allowed = np.array([word in words or word in (START, END) for word in self.vocabulary])
        keep = is_allowed[self.trie.word]
        for n in range(2, self.order + 1):
            below = self.nodes(n - 1)
            level = self.level(n)
            goes_on = keep[below] & (self.trie.word[below] != self.numbers[END])
            keep[self.nodes(n)] &= goes_on[level.history] & (level.word != self.numbers[START])
        return self.subset(keep)

    def save(self, path: Path) -> None:
        """Write the model for `load`: a line of JSON, and then the trie's arrays."""
        header = json.dumps({"format": _FORMAT, "sizes": self.sizes, "vocabulary": self.vocabulary}).encode()
        padding = b" " * (-(len(header) + 1) % _ALIGNMENT)
        with atomic(path) as scratch, scratch.open("wb") as file:
            file.write(header + padding + b"\n")
            for array in self.trie:
                file.write(array.data)

    @classmethod
    def load(cls, path: Path) -> "NgramModel":
        """Map a saved model into memory. Raises `DamagedFile` if it is missing, or does not fit its own header."""
        try:
            with path.open("rb") as file:
                header = json.loads(file.readline())
                offset = file.tell()
            check_format(path, header["format"], _FORMAT)
            sizes = header["sizes"]
            nodes = 1 + sum(sizes)
            histories = nodes - sizes[-1]
            arrays = []
            for dtype, length in zip(DTYPES, (nodes, nodes, histories, histories, histories + 1), strict=True):
                arrays.append(np.asarray(np.memmap(path, dtype, "r", offset, length)))
                offset += arrays[-1].nbytes
        except FileNotFoundError:
            raise DamagedFile(path, "is missing") from None
        except UserError:
            raise
        except (ValueError, KeyError, TypeError):
            raise DamagedFile(path, "is damaged or cut short") from None
        return cls(header["vocabulary"], sizes, Trie(*arrays))
