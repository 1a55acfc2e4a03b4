"""A decoding graph whose n-gram is over letters, so that it can spell words which no text has shown it.

Each of its "words" is one letter, and a letter that does not end a word carries the mark `CONTINUES`.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from asr.graphs.graph_lang import ChainGraphLang
from asr.graphs.pronouncer import NOISE, Phones, letters_of
from asr.text.lexicon_file import NO_WEIGHTS, Weights

CONTINUES = "<+>"
_WITHIN_WORD = Weights(silence_follows=1e-4)  # which all but forbids a pause inside a word


@dataclass(frozen=True)
class LetterGraphLang(ChainGraphLang):
    """The lang of a chain model whose phones are letters, with each letter as a word of the graph."""

    def cache_inputs(self) -> dict[str, Any]:
        return super().cache_inputs() | {"letters": CONTINUES}

    def lexicon_words(self) -> Collection[str]:
        letters = self.lang.pronouncer.phones[NOISE + 1 :]
        return dict.fromkeys(letter + mark for letter in letters for mark in ("", CONTINUES))

    def split(self, text: str) -> list[str]:
        marked = []
        for word in super().split(text):
            *inner, last = letters_of(word)
            marked += [*(letter + CONTINUES for letter in inner), last]
        return marked

    def variants(self, word: str) -> dict[Phones, Weights]:
        weights = _WITHIN_WORD if word.endswith(CONTINUES) else NO_WEIGHTS
        return dict.fromkeys(super().variants(word.removesuffix(CONTINUES)), weights)


def join_letters(marked: Iterable[str]) -> list[str]:
    """Put marked letters together into words. The words of any other graph stay as they are."""
    words = []
    continues = False
    for letter in marked:
        if not continues:
            words.append("")
        words[-1] += letter.removesuffix(CONTINUES)
        continues = letter.endswith(CONTINUES)
    return words
