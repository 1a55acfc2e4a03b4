"""A decoding graph whose n-gram is over letters, so that it can spell words which no text has shown it.

Each of its "words" is one letter, and a letter that does not end a word carries the mark `CONTINUES`.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from asr.errors import UserError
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
        if clashing := [letter for letter in letters if letter.endswith(CONTINUES)]:
            raise UserError(
                f"the transcripts have the word {clashing[0]}, and a graph over letters uses {CONTINUES} as a mark of "
                "its own. Respell the word, or set lm.letter_order=null."
            )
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


def is_over_letters(graph_words: Collection[str]) -> bool:
    """Return whether these are the words of a letter graph, which has each letter both with the mark and without."""
    letters = {word.removesuffix(CONTINUES) for word in graph_words if word.endswith(CONTINUES)}
    return bool(letters) and letters.issubset(graph_words)


def word_places(marked: Sequence[str]) -> Iterator[slice]:
    """Yield the part of the marked letters that each word takes. A path may end within its last word."""
    start = 0
    for stop, letter in enumerate(marked, 1):
        if stop == len(marked) or not letter.endswith(CONTINUES):
            yield slice(start, stop)
            start = stop


def spelt_word(marked: Iterable[str]) -> str:
    """Return the word that these marked letters spell."""
    return "".join(letter.removesuffix(CONTINUES) for letter in marked)


def join_letters(marked: Sequence[str]) -> list[str]:
    """Put marked letters together into words."""
    return [spelt_word(marked[place]) for place in word_places(marked)]
