"""Guesses pronunciations from spelling, with a joint-sequence model (Bisani and Ney, 2008) of a lexicon.

The model is an n-gram over graphones, as in Phonetisaurus. Guessing finds the likeliest graphones that spell a word.
"""

import hashlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numba
import numpy as np
from numpy.typing import NDArray

from asr.text import kneser_ney
from asr.text.graphones import MOST_PHONES, Graphone, align
from asr.text.ngrams import END, START, NgramModel
from asr.text.trie import ROOT, Trie, next_history, word_score

MOST_LETTERS = 30  # a longer word is neither learnt from nor guessed
MOST_ENTRIES = 200_000  # of a larger lexicon, evenly spread words are learnt from
_ORDER = 7
_BEAM = 16
_NO_PHONE = -1
_START_NUMBER, _END_NUMBER, _FIRST_GRAPHONE = range(3)

Phones = tuple[int, ...]


def _letters(word: str) -> list[int]:
    """Return a word's code points. Accents, and the parts of a Korean syllable, are letters of their own."""
    return [ord(letter) for letter in unicodedata.normalize("NFD", word)]


@dataclass(frozen=True, eq=False)
class G2p:
    """A grapheme-to-phoneme model. Its arrays are the aligned lexicon, which is far smaller than the n-gram of it.

    Attributes:
        letters: The letter of each graphone, in rising order.
        phones: A row for each graphone, with its phones and then -1s.
        aligned: The lexicon's entries, end to end. Each is a 0, then 2 plus the number of each graphone, then a 1.
    """

    letters: NDArray
    phones: NDArray
    aligned: NDArray

    @classmethod
    def fit(cls, lexicon: Mapping[str, Sequence[Phones]]) -> "G2p | None":
        """Learn from the words' pronunciations. Return None if no word's letters can be aligned with its phones."""
        entries = [(_letters(word), phones) for word, variants in lexicon.items() for phones in variants]
        entries = [
            (letters, phones)
            for letters, phones in entries
            if len(letters) <= MOST_LETTERS and 0 < len(phones) <= MOST_PHONES * len(letters)
        ]
        if not entries:
            return None
        stride = -(-len(entries) // MOST_ENTRIES)
        alignments = align(entries[::stride])
        graphones: list[Graphone] = sorted({graphone for alignment in alignments for graphone in alignment})
        numbers = {graphone: number for number, graphone in enumerate(graphones, _FIRST_GRAPHONE)}
        aligned = []
        for alignment in alignments:
            aligned += [_START_NUMBER, *map(numbers.__getitem__, alignment), _END_NUMBER]
        padded = [phones + (_NO_PHONE,) * (MOST_PHONES - len(phones)) for _, phones in graphones]
        letters = [letter for letter, _ in graphones]
        return cls(np.array(letters, np.int32), np.array(padded, np.int32), np.array(aligned, np.int32))

    def arrays(self) -> dict[str, NDArray]:
        """Return the arguments with which the class makes this model again."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in self.arrays().values())).hexdigest()

    @cached_property
    def _ngram(self) -> NgramModel:
        vocabulary = [START, END, *map(str, range(len(self.letters)))]
        return kneser_ney.estimate_numbered(kneser_ney.NumberedText(vocabulary, self.aligned), _ORDER)

    def guess(self, word: str) -> Phones:
        """Return the likeliest pronunciation. It is empty for a word that is too long, or has an unknown letter.

        It is empty for a word with a digit too, since 13 is not said as a 1 and a 3.
        """
        if any(map(str.isdigit, word)):
            return ()
        letters = _letters(word)
        firsts = np.searchsorted(self.letters, letters, "left")
        stops = np.searchsorted(self.letters, letters, "right")
        if not 0 < len(letters) <= MOST_LETTERS or (firsts == stops).any():
            return ()
        graphones = _search(self._ngram.trie, firsts + _FIRST_GRAPHONE, stops + _FIRST_GRAPHONE)
        phones = self.phones[graphones - _FIRST_GRAPHONE]
        return tuple(phones[phones != _NO_PHONE].tolist())


@numba.njit(cache=True, nogil=True)
def _search(trie: Trie, firsts: NDArray, stops: NDArray) -> NDArray:
    """Return the likeliest graphones by a beam search. Letter i may be any graphone from firsts[i] up to stops[i]."""
    histories = np.array([next_history(trie, ROOT, _START_NUMBER)])
    scores = np.zeros(1)
    parents = np.zeros((len(firsts), _BEAM), np.int64)
    choices = np.zeros_like(parents)
    for letter in range(len(firsts)):
        count = stops[letter] - firsts[letter]
        extended = np.empty(len(scores) * count)
        for candidate in range(len(extended)):
            parent, offset = divmod(candidate, count)
            extended[candidate] = scores[parent] + word_score(trie, histories[parent], firsts[letter] + offset)
        new_histories = np.empty(_BEAM, np.int64)
        scores = np.empty(_BEAM)
        kept = 0
        for candidate in np.argsort(-extended, kind="mergesort"):
            parent, offset = divmod(candidate, count)
            history = next_history(trie, histories[parent], firsts[letter] + offset)
            if history not in new_histories[:kept]:  # of two with one history, the worse never wins
                new_histories[kept] = history
                scores[kept] = extended[candidate]
                parents[letter, kept] = parent
                choices[letter, kept] = firsts[letter] + offset
                kept += 1
            if kept == _BEAM:
                break
        histories = new_histories[:kept]
        scores = scores[:kept]
    for place in range(len(scores)):
        scores[place] += word_score(trie, histories[place], _END_NUMBER)
    best = scores.argmax()
    graphones = np.empty(len(firsts), np.int64)
    for letter in range(len(firsts) - 1, -1, -1):
        graphones[letter] = choices[letter, best]
        best = parents[letter, best]
    return graphones
