"""Shallow fusion: adds a word n-gram's scores to a beam search, token by token, under any tokenizer."""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.text.ngrams import END, NEVER, START, UNKNOWN_WORD, Ngram, NgramModel
from asr.text.units import UNKNOWN, WORD_START, Units

_CACHED_SCORES = 2**22  # in each cache of rows


class Context(NamedTuple):
    history: Ngram  # the last whole words
    partial: str  # the word that is being spelt


class Fusion:
    """Adds `weight` times a transcript's natural log-probability under `lm` to its score, and `bonus` for each word.

    A word that `lm` lacks scores as <unk>, or as the rarest word if there is no <unk>, plus the log-probability of
    spelling it with random letters. An unfinished word scores as the likeliest word that begins with it, and that
    estimate is corrected when the word ends.
    """

    def __init__(self, lm: NgramModel, units: Units, weight: float, bonus: float) -> None:
        self._lm = lm
        self._scale = weight * math.log(10)
        self._bonus = bonus
        self._subwords = units.kind != "word"
        self._texts = [symbol.removeprefix(WORD_START) for symbol in units.symbols]
        self._starts_word = np.array([symbol.startswith(WORD_START) for symbol in units.symbols])
        letters = set("".join(self._texts[UNKNOWN + 1 :]))
        self._letter_score = -math.log10(len(letters) + 1)  # the end of the word is one more choice
        unigrams = {word: lm.orders[0][word,][0] for word in lm.words}
        usable = {word: score for word, score in unigrams.items() if score > NEVER}
        self._unknown = next((word for word in usable if word.lower() == UNKNOWN_WORD), None)
        self._rarest = usable[self._unknown] if self._unknown else min(usable.values(), default=0.0)
        whole = set(self._texts[UNKNOWN + 1 :])
        self.words = {word for word in unigrams if (letters.issuperset(word) if self._subwords else word in whole)}
        self.start = Context(self._truncate((START,)), "")

        cached = lru_cache(max(64, _CACHED_SCORES // len(units)))
        self._spelling_row = cached(self._make_spelling_row)
        self._word_row = cached(self._make_word_row)
        self._best_completion: dict[str, float] = {}
        self._followers: dict[Ngram, dict[int, float]] = defaultdict(dict)
        if self._subwords:
            for word in sorted(self.words, key=unigrams.__getitem__):
                self._best_completion |= {word[:size]: unigrams[word] for size in range(1, len(word) + 1)}
            self._first_tokens = np.array([self._lookahead(text) for text in self._texts])
        else:
            ids = {text: token for token, text in enumerate(self._texts) if token > UNKNOWN}
            for order in lm.orders:
                for ngram, (score, _) in order.items():
                    if ngram[-1] in ids:
                        self._followers[ngram[:-1]][ids[ngram[-1]]] = score
            self._out_of_vocabulary = np.array([text not in self.words for text in self._texts])
            self._spelling = np.array([self._letter_score * (len(text) + 1) for text in self._texts])

    def after(self, context: Context, token: int) -> Context:
        """Return the context that follows `context` when `token` is emitted."""
        text = self._texts[token]
        if not self._subwords:
            return Context(self._extend_history(context.history, text), "")
        if self._starts_word[token]:
            return Context(self._extend_history(*context), text)
        return Context(context.history, context.partial + text)

    def gains(self, context: Context) -> NDArray:
        """Return what each token would add to the score in this context."""
        if self._subwords:
            finished_word = np.where(self._starts_word, self._word_score(*context), 0.0)
            return self._spelling_row(context.partial) + finished_word
        spelt = self._unknown_score(context.history) + self._spelling
        return self._scale * np.where(self._out_of_vocabulary, spelt, self._word_row(context.history)) + self._bonus

    def ending(self, context: Context) -> float:
        """Return what the end of the transcript adds to the score in this context."""
        correction = self._word_score(*context) - self._lookahead(context.partial)
        return correction + self._scale * self._lm.log10(self._extend_history(*context), END)

    def _truncate(self, history: Ngram) -> Ngram:
        return history[max(0, len(history) + 1 - len(self._lm.orders)) :]

    def _extend_history(self, history: Ngram, word: str) -> Ngram:
        known = word if word in self.words else self._unknown or UNKNOWN_WORD
        return self._truncate((*history, known)) if word else history

    def _unknown_score(self, history: Ngram) -> float:
        return self._lm.log10(history, self._unknown) if self._unknown else self._rarest

    def _word_score(self, history: Ngram, word: str) -> float:
        """Return the score of a finished word."""
        if not word:
            return 0.0
        if word in self.words:
            return self._scale * self._lm.log10(history, word) + self._bonus
        return self._scale * (self._unknown_score(history) + self._letter_score * (len(word) + 1)) + self._bonus

    def _lookahead(self, partial: str) -> float:
        """Return the provisional score of an unfinished word."""
        if not partial:
            return 0.0
        spelt = self._rarest + self._letter_score * (len(partial) + 1)
        return self._scale * max(spelt, self._best_completion.get(partial, spelt)) + self._bonus

    def _make_spelling_row(self, partial: str) -> NDArray:
        """Return how each token would change the provisional score of the unfinished word `partial`."""
        continued = [self._lookahead(partial + text) for text in self._texts]
        return np.where(self._starts_word, self._first_tokens, continued) - self._lookahead(partial)

    def _make_word_row(self, history: Ngram) -> NDArray:
        """Return log10 P(word | history) for each token that is a word of the language model."""
        if history:
            row = self._word_row(history[1:]) + self._lm.orders[len(history) - 1].get(history, (0, 0))[1]
        else:
            row = np.zeros(len(self._texts))
        followers = self._followers.get(history, {})
        row[list(followers)] = list(followers.values())
        return row


class FusedSearch:
    """Numbers the contexts that one search meets, so that its beam can hold them in a tensor. The start is 0."""

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._contexts = [fusion.start]
        self._numbers = {fusion.start: 0}

    def gains(self, numbers: Tensor) -> Tensor:
        distinct, places = numbers.unique(return_inverse=True)
        rows = np.stack([self._fusion.gains(self._contexts[number]) for number in distinct.tolist()])
        return torch.from_numpy(rows).to(numbers.device, torch.float32)[places]

    def after(self, numbers: Tensor, tokens: Tensor) -> Tensor:
        found = []
        for number, token in zip(numbers.flatten().tolist(), tokens.flatten().tolist(), strict=True):
            context = self._fusion.after(self._contexts[number], token)
            if context not in self._numbers:
                self._numbers[context] = len(self._contexts)
                self._contexts.append(context)
            found.append(self._numbers[context])
        return numbers.new_tensor(found).view_as(numbers)

    def endings(self, numbers: Tensor) -> Tensor:
        scores = [self._fusion.ending(self._contexts[number]) for number in numbers.flatten().tolist()]
        return torch.tensor(scores, device=numbers.device).view_as(numbers)
