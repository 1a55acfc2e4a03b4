"""Shallow fusion: adds a word n-gram's scores to a beam search, token by token, under any tokenizer."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.search.lookahead import Lookahead
from asr.text.ngrams import END, START, NgramModel
from asr.text.trie import ROOT, next_history, word_score, word_scores
from asr.text.units import UNKNOWN, WORD_START, Units

_CACHED_SCORES = 2**22  # in each cache of rows
_LEAST_PROBABILITY = 1e-300


class Context(NamedTuple):
    history: int  # the n-gram's node for the last whole words
    partial: str  # the word that is being spelt
    estimate: float  # what the score holds for that word so far


class _Choices(NamedTuple):
    """What may follow one history and one unfinished word."""

    finished: float  # the score of the word, if it ends here
    next_history: int  # the history that it then leaves
    estimates: NDArray  # for each token, the score of the word that is being spelt after it
    totals: NDArray  # the same, plus `finished` for the tokens that start a word


class Fusion:
    """Adds `weight` times a transcript's natural log-probability under `lm` to its score, and `bonus` for each word.

    A word that `lm` lacks scores as <unk>, or as the rarest word if there is no <unk>, plus the log-probability of
    spelling it with random letters. An unfinished word scores as all the words that it may become, after the words
    before it, and that estimate is corrected when the word ends.

    `expects_new_words` is for a model that has every word of its text, and so has never seen <unk>. New words together
    are then taken to be as likely as all of the text's rarest words together.
    """

    def __init__(
        self, lm: NgramModel, units: Units, weight: float, bonus: float, expects_new_words: bool = False
    ) -> None:
        self._lm = lm
        self._scale = weight * math.log(10)
        self._bonus = bonus
        self._subwords = units.kind != "word"
        self._texts = [symbol.removeprefix(WORD_START) for symbol in units.symbols]
        self._starts_word = np.array([symbol.startswith(WORD_START) or not self._subwords for symbol in units.symbols])
        self._lengths = np.array([len(text) for text in self._texts])
        letters = set("".join(self._texts[UNKNOWN + 1 :]))
        self._letter_score = -math.log10(len(letters) + 1)  # the end of the word is one more choice
        self._unknown_gain = _gain_of_new_words(lm) if expects_new_words else 0.0
        whole = set(self._texts[UNKNOWN + 1 :])
        self.words = {word for word in lm.words if (letters.issuperset(word) if self._subwords else word in whole)}
        self.start = Context(next_history(lm.trie, ROOT, lm.numbers[START]), "", 0.0)

        rows = max(64, _CACHED_SCORES // len(units))
        self._choices = lru_cache(rows)(self._make_choices)
        self._first_estimates = lru_cache(rows)(self._make_first_estimates)
        if self._subwords:
            self._lookahead = Lookahead(lm, self._texts, rows)
        else:
            self._is_known = np.array([text in self.words for text in self._texts])
            self._numbers = np.array([lm.numbers.get(text, 0) for text in self._texts])

    def after(self, context: Context, token: int) -> Context:
        """Return the context that follows `context` when `token` is emitted."""
        choices = self._choices(context.history, context.partial)
        text = self._texts[token]
        estimate = choices.estimates.item(token)
        if self._starts_word[token]:
            return Context(choices.next_history, text, estimate)
        return Context(context.history, context.partial + text, estimate)

    def gains(self, context: Context) -> NDArray:
        """Return what each token would add to the score in this context."""
        return self._choices(context.history, context.partial).totals - context.estimate

    def ending(self, context: Context) -> float:
        """Return what the end of the transcript adds to the score in this context."""
        choices = self._choices(context.history, context.partial)
        end = word_score(self._lm.trie, choices.next_history, self._lm.numbers[END])
        return choices.finished - context.estimate + self._scale * end

    def _make_choices(self, history: int, partial: str) -> _Choices:
        finished, following = self._finish(history, partial)
        estimates = self._first_estimates(following)
        if self._subwords and partial:
            estimates = np.where(self._starts_word, estimates, self._estimates(history, partial))
        return _Choices(finished, following, estimates, estimates + finished * self._starts_word)

    def _finish(self, history: int, word: str) -> tuple[float, int]:
        """Return the score of a finished word, and the history that it leaves."""
        lm = self._lm
        if not word:
            return 0.0, history
        if word in self.words:
            score = word_score(lm.trie, history, lm.numbers[word])
            following = next_history(lm.trie, history, lm.numbers[word])
        else:
            score = self._unknown_score(history) + self._letter_score * (len(word) + 1)
            following = next_history(lm.trie, history, lm.numbers[lm.unknown_word]) if lm.unknown_word else ROOT
        return self._scale * score + self._bonus, following

    def _unknown_score(self, history: int) -> float:
        lm = self._lm
        if lm.unknown_word is None:
            return lm.rarest_score
        return word_score(lm.trie, history, lm.numbers[lm.unknown_word]) + self._unknown_gain

    def _make_first_estimates(self, history: int) -> NDArray:
        """Return the score of a word of which there is only each token so far."""
        if self._subwords:
            return np.where(self._lengths > 0, self._estimates(history, ""), 0.0)
        spelt = self._unknown_score(history) + self._letter_score * (self._lengths + 1)
        scores = np.where(self._is_known, word_scores(self._lm.trie, history, self._numbers), spelt)
        return self._scale * scores + self._bonus

    def _estimates(self, history: int, partial: str) -> NDArray:
        """Return the score of the unfinished word `partial`, once each token has been added to it."""
        spelt = self._unknown_score(history) + self._letter_score * (len(partial) + self._lengths)
        known = np.log10(self._lookahead.probabilities(history, partial) + _LEAST_PROBABILITY)
        return np.asarray(self._scale * np.maximum(known, spelt) + self._bonus)


def _gain_of_new_words(lm: NgramModel) -> float:
    """Return log10 of the factor that makes <unk> as likely as all of the rarest other words together."""
    scores = lm.trie.score[lm.nodes(1)]
    unknown = scores[lm.numbers[str(lm.unknown_word)]]
    others = scores[scores > unknown]
    rarest = others.min(initial=0.0)
    return float(rarest - unknown + math.log10(max(1, int((others == rarest).sum()))))
