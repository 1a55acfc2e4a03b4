"""Turns transcripts into phones, by a lexicon, by guessing or by spelling."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from asr.text.g2p import G2p
from asr.text.lexicon import Lexicon
from asr.text.lexicon_file import NO_WEIGHTS, Weights
from asr.text.ngrams import sentence_words

NO_PHONE = 0  # the left context at the start of an utterance
SILENCE = 1
NOISE = 2  # also stands for a word without a pronunciation
_RESERVED = ["<eps>", "<sil>", "<spn>"]
_ALIASES = {"sil": "<sil>", "<sil>": "<sil>", "spn": "<spn>", "<spn>": "<spn>"}
# Under lang.lexicon=words, frequent words get phones that no other word uses.
_PHONES_PER_WORD = 3
_FREQUENT_WORD_COUNT = 20
_MOST_FREQUENT_WORDS = 500
# A word that holds a tag is one phone. Stored models depend on this rule, so it does not follow that of CER.
_HOLDS_A_TAG = re.compile(r"\[.*\]|<.*>|!SIL")

Phones = tuple[int, ...]


@dataclass(frozen=True)
class Pronouncer:
    """The phone set of a chain model, and the pronunciations of its words."""

    phones: list[str]
    words: dict[str, list[Phones]]
    spells: bool  # the phones are letters, so any word that is made of them has a pronunciation
    splits: bool  # an unknown word is cut into the longest known ones
    weights: dict[str, list[Weights]] = field(default_factory=dict)  # in the order of `words`, for those that have any
    g2p: G2p | None = None  # guesses the pronunciation of a word that is not among `words`

    @classmethod
    def of_lexicon(cls, lexicon: Lexicon, splits: bool = False, spells: bool = False) -> "Pronouncer":
        """Number the phones of a lexicon. Its `sil` and `spn`, in any case, become silence and noise."""
        used = {phone for variants in lexicon.pronunciations.values() for variant in variants for phone in variant}
        phones = _RESERVED + sorted(phone for phone in used if phone.lower() not in _ALIASES)
        ids = {phone: index for index, phone in enumerate(phones)}
        ids |= {phone: ids[_ALIASES[phone.lower()]] for phone in used if phone.lower() in _ALIASES}
        words = {}
        weights = {}
        for word, variants in lexicon.pronunciations.items():
            numbered = {tuple(ids[phone] for phone in each): lexicon.weights_of(word, each) for each in variants}
            words[word] = list(numbered)
            if any(each != NO_WEIGHTS for each in numbered.values()):
                weights[word] = list(numbered.values())
        return cls(phones, words, spells, splits, weights)

    @classmethod
    def of_letters(cls, texts: Iterable[str], splits: bool = False) -> "Pronouncer":
        """Pronounce the words of `texts` by their letters.

        With `splits`, a line without spaces is not taken for one word, and each letter is a word too.
        """
        words: set[str] = set()
        for line in map(str.split, texts):
            if len(line) > 1 or not splits:
                words.update(line)
            if splits:
                words.update(letter for word in line for letter in letters_of(word))
        return cls.of_lexicon(Lexicon({word: [letters_of(word)] for word in sorted(words)}), splits, spells=True)

    @classmethod
    def of_words(cls, texts: Sequence[str], frames: Sequence[int]) -> "Pronouncer":
        """Give frequent words phones of their own, and spell the others.

        Spelling misleads most in a small vocabulary: the word W sounds nothing like the letter in TWO. `frames` has the
        number of output frames of each text. A word also gets its own phones if its letters do not fit into those.
        """
        counts = Counter(word for text in texts for word in text.split())
        own_phones = {
            word: _PHONES_PER_WORD
            for word, count in counts.most_common(_MOST_FREQUENT_WORDS)
            if count >= _FREQUENT_WORD_COUNT
        }

        def pronounce(word: str) -> list[str]:
            letters = letters_of(word)
            if word not in own_phones:
                return letters
            return [f"{word}_{position}" for position in range(min(own_phones[word], len(letters) + 1))]

        for text, frame_count in zip(texts, frames, strict=True):
            words = text.split()
            if len(words) <= frame_count < sum(len(pronounce(word)) for word in words):
                most = min(_PHONES_PER_WORD, frame_count // len(words))
                own_phones |= {word: most for word in words if len(pronounce(word)) > most}
        return cls.of_lexicon(Lexicon({word: [pronounce(word)] for word in sorted(counts)}), spells=True)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {phone: index for index, phone in enumerate(self.phones)}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.words), default=1)

    @cached_property
    def _guesses(self) -> dict[str, Phones]:
        return {}

    def spoken_words(self) -> dict[str, list[Phones]]:
        """Return the words whose spelling stands for sounds, which leaves out tags, silence and noise."""
        return {
            word: variants
            for word, variants in self.words.items()
            if not _HOLDS_A_TAG.search(word) and min(map(min, variants)) > NOISE
        }

    def variants(self, word: str) -> list[Phones]:
        """Return the pronunciations of a word. The list is empty if it has none."""
        if word in self.words:
            return self.words[word]
        if self.spells:
            letters = tuple(self._ids.get(letter, NO_PHONE) for letter in letters_of(word))
            return [] if NO_PHONE in letters else [letters]
        if self.g2p is None or _HOLDS_A_TAG.search(word):
            return []
        if word not in self._guesses:
            self._guesses[word] = self.g2p.guess(word)
        return [self._guesses[word]] if self._guesses[word] else []

    def weighted_variants(self, word: str) -> dict[Phones, Weights]:
        """Return the pronunciations of a word, each with its weights."""
        variants = self.variants(word)
        return dict(zip(variants, self.weights.get(word, [NO_WEIGHTS] * len(variants)), strict=True))

    def split(self, text: str) -> list[str]:
        """Split a transcript into its words, leaving out <s> and </s>."""
        words = sentence_words(text)
        return [part for word in words for part in self._parts(word)] if self.splits else words

    def _parts(self, word: str) -> Iterable[str]:
        """Cut a word into the longest known words, from the left. Where none fits, cut off one character."""
        while word:
            sizes = range(min(len(word), self._longest), 0, -1)
            size = next((size for size in sizes if word[:size] in self.words), len(letters_of(word)[0]))
            yield word[:size]
            word = word[size:]

    def alternatives(self, words: Sequence[str]) -> list[list[Phones]]:
        """Return each word's pronunciations. A word that has none is pronounced as noise."""
        return [self.variants(word) or [(NOISE,)] for word in words]

    def choices(self, words: Sequence[str]) -> list[dict[Phones, float]]:
        """Return the `alternatives` of each word with their probabilities, which sum to 1."""
        choices = []
        for word in words:
            variants = self.weighted_variants(word) or {(NOISE,): NO_WEIGHTS}
            total = sum(weights.probability for weights in variants.values())
            choices.append({phones: weights.probability / total for phones, weights in variants.items()})
        return choices

    def lexicon(self) -> Lexicon:
        """Return the pronunciations with the names of their phones."""
        return Lexicon.of_entries(
            (word, [self.phones[phone] for phone in phones], weights)
            for word in self.words
            for phones, weights in self.weighted_variants(word).items()
        )


def letters_of(word: str) -> list[str]:
    """Return the phones of a word that is spelled: its letters, or the whole word if it holds a tag."""
    return [word] if _HOLDS_A_TAG.search(word) else list(word)
