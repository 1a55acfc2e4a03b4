"""Hotwords: a bonus in beam search for each letter of a transcript that belongs to a listed phrase.

Phrases are matched with the text that the tokens spell, without regard to case. So it does not matter how the model
splits a phrase into tokens, or how it capitalises it.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.text.phrases import UNSPACED_LETTER, folded, token_texts
from asr.text.units import Units

_CACHED_SCORES = 2**22
_SYLLABLE_WEIGHT = 3  # a character of Chinese, Japanese or Korean says about as much as this many letters
# The kinds of character, each named by one of its members. A letter of a script without spaces is of the space's kind.
_LETTER, _SPACE, _PUNCTUATION = "a", " ", "."


class Match(NamedTuple):
    """How a transcript ends, as far as the phrases are concerned."""

    text: str  # its longest ending that a phrase begins with
    owed: tuple[int, ...]  # for each of those characters, the bonus to take back if no whole phrase covers it
    last_kind: str  # the kind of its last character


class Hotwords:
    """Adds `bonus` to a transcript's score for each character that one or more whole phrases cover.

    A phrase must begin and end at the edge of a word, in scripts that have such edges. The beginning of a phrase earns
    the bonus at once, so that it stays in the beam, and pays it back if the phrase breaks off.
    """

    def __init__(self, phrases: Iterable[str], units: Units, bonus: float) -> None:
        self._bonus = bonus
        self._texts = token_texts(units)
        self._tokens = _token_index(units)
        self._phrases = {folded(phrase).strip() for phrase in phrases} - {""}
        # For each beginning of a phrase, the characters that can follow it.
        self._next: dict[str, str] = dict.fromkeys([*self._phrases, ""], "")
        for phrase in self._phrases:
            for length, character in enumerate(phrase):
                known = self._next.get(phrase[:length], "")
                if character not in known:
                    self._next[phrase[:length]] = known + character
        self.start = Match("", (), _SPACE)
        self._fresh_gains = cache(self._make_fresh_gains)
        self._gains = lru_cache(max(64, _CACHED_SCORES // len(units)))(self._make_gains)

    def after(self, context: Match, token: int) -> Match:
        """Return the context that follows `context` when `token` is emitted."""
        return self._read(context, self._texts[token])[0]

    def gains(self, context: Match) -> NDArray:
        """Return what each token would add to the score in this context."""
        return self._gains(context)

    def ending(self, context: Match) -> float:
        """Return what the end of the transcript adds to the score in this context."""
        return -self._bonus * sum(self._owed_at_edge(context))

    def _read(self, match: Match, text: str) -> tuple[Match, float]:
        """Return the match after some more text, and what that text adds to the score."""
        gain = 0
        for character in text:
            if character == " " and match.last_kind == _SPACE:
                continue
            kind, weight = _kind_and_weight(character)
            inside_word = kind == match.last_kind == _LETTER
            owed = (*(match.owed if inside_word else self._owed_at_edge(match)), weight)
            longer = match.text + character
            start = 1 if inside_word and not match.text else next(self._phrase_starts(longer), len(longer))
            gain += weight - sum(owed[:start])
            match = Match(longer[start:], owed[start:], kind)
        return match, self._bonus * gain

    def _phrase_starts(self, text: str) -> Iterator[int]:
        """Yield each edge of a word from which the rest of the text begins a phrase."""
        for start in range(len(text)):
            if text[start:] in self._next and _is_edge(text, start):
                yield start

    def _owed_at_edge(self, match: Match) -> tuple[int, ...]:
        """Return what is still owed if a word ends here, which completes any phrase that the match ends with."""
        for start in self._phrase_starts(match.text):
            if match.text[start:] in self._phrases:
                return match.owed[:start] + (0,) * (len(match.text) - start)
        return match.owed

    def _make_gains(self, match: Match) -> NDArray:
        """Most tokens break the match off, and then gain what they would without it. Only the others are read."""
        inside_word = self._tokens.starts_with_letter & (match.last_kind == _LETTER)
        repaid = np.where(inside_word, np.float32(self._bonus * sum(match.owed)), np.float32(-self.ending(match)))
        gains = self._fresh_gains(match.last_kind) - repaid
        beginnings = [match.text[start:] for start in self._phrase_starts(match.text)]
        for token in self._continuing(beginnings):
            gains[token] = self._read(match, self._texts[token])[1]
        return np.asarray(gains)

    def _make_fresh_gains(self, last_kind: str) -> NDArray:
        """Return each token's gain where no phrase has begun."""
        gains = np.zeros(len(self._texts), np.float32)
        for token in self._continuing([""]):
            gains[token] = self._read(Match("", (), last_kind), self._texts[token])[1]
        return gains

    def _continuing(self, beginnings: list[str]) -> set[int]:
        """Return at least the tokens that stay within a phrase, or complete one, after one of the `beginnings`."""
        index = self._tokens
        found = set(index.with_tail.get(" ", ()))
        waiting = [(beginning, "") for beginning in beginnings]
        while waiting:
            beginning, read = waiting.pop()
            for character in self._next[beginning + read]:
                longer = read + character
                if longer in index.with_tail_from:
                    completes = beginning + longer in self._phrases
                    found.update(index.with_tail_from[longer] if completes else index.with_tail.get(longer, ()))
                    waiting.append((beginning, longer))
        return found


class _TokenIndex(NamedTuple):
    """Finds tokens by their tails. A tail is a token's text from its start, or from any edge of a word inside it."""

    with_tail: dict[str, list[int]]
    with_tail_from: dict[str, list[int]]  # by each beginning of a tail
    starts_with_letter: NDArray


@lru_cache(4)
def _token_index(units: Units) -> _TokenIndex:
    texts = token_texts(units)
    with_tail = defaultdict(list)
    with_tail_from = defaultdict(list)
    for token, text in enumerate(texts):
        for start in range(len(text)):
            if _is_edge(text, start) and (start == 0 or text[start] != " "):
                with_tail[text[start:]].append(token)
                for end in range(start + 1, len(text) + 1):
                    with_tail_from[text[start:end]].append(token)
    starts_with_letter = np.array([bool(text) and _kind_and_weight(text[0])[0] == _LETTER for text in texts])
    return _TokenIndex(dict(with_tail), dict(with_tail_from), starts_with_letter)


def _is_edge(text: str, place: int) -> bool:
    """Return whether this place in the text is its start, or at least not between two letters of one word."""
    return place == 0 or not _kind_and_weight(text[place - 1])[0] == _kind_and_weight(text[place])[0] == _LETTER


@cache
def _kind_and_weight(character: str) -> tuple[str, int]:
    weight = _SYLLABLE_WEIGHT if unicodedata.east_asian_width(character) == "W" else 1
    if character == " " or UNSPACED_LETTER.match(character):
        return _SPACE, weight
    is_letter = unicodedata.category(character)[0] in "LMN"  # letters, their marks, and digits
    return _LETTER if is_letter else _PUNCTUATION, weight
