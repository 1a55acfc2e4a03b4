"""Spells the words of a lexicon as the normalised transcripts spell them."""

import unicodedata
from collections.abc import Callable

from asr.text.lexicon import Lexicon
from asr.text.tags import is_tag


def respell(lexicon: Lexicon, normalise: Callable[[str], str], merge_all: bool = False) -> tuple[Lexicon, list[str]]:
    """Return the lexicon with normalised words, and those of its words that have turned into another one.

    Words that differ only in case or Unicode form pool their pronunciations. But "in." is not "in", so a word that
    loses punctuation and then meets another is left out. With `merge_all`, it adds its pronunciations instead.
    """
    spellings = {word: _spelling(word, normalise) for word in lexicon.pronunciations}
    stripped = {word for word, spelt in spellings.items() if _punctuation(word) > _punctuation(spelt)}
    taken = {spelt for word, spelt in spellings.items() if word not in stripped}
    clashing = {word for word in stripped if spellings[word] in taken}
    kept = (
        (spellings[word], phones, weights)
        for word, phones, weights in lexicon.entries()
        if merge_all or word not in clashing
    )
    return Lexicon.of_entries(kept), sorted(clashing)


def _spelling(word: str, normalise: Callable[[str], str]) -> str:
    """Return the word as a transcript would have it, or unchanged if it would become several words or none."""
    # Alone, a tag such as <NOISE> would be taken for a transcript without speech.
    spelt = normalise(f"{word} {word}").split()[:1] if is_tag(word) else normalise(word).split()
    return spelt[0] if len(spelt) == 1 else word


def _punctuation(word: str) -> int:
    if word.isalpha():
        return 0
    return sum(unicodedata.category(character).startswith("P") for character in unicodedata.normalize("NFKC", word))
