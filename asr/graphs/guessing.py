"""Teaches a lexicon's pronouncer to guess the words that it lacks, if spelling predicts the lexicon well enough."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from asr.graphs.pronouncer import Phones, Pronouncer
from asr.scoring import align
from asr.text.g2p import G2p

FEWEST_WORDS = 300  # with fewer, the held-out words are too few to tell good guesses from bad
MOST_PHONE_ERRORS = 0.35  # a share of the phones; worse guesses would teach the model wrong sounds
_MOST_HELD_OUT = 2000

Words = Mapping[str, Sequence[Phones]]


class Accuracy(NamedTuple):
    """How well the pronunciations of some words were guessed.

    Attributes:
        words: The number of words.
        wrong_words: The share of the words whose guess is none of their pronunciations.
        phone_errors: The phone error rate, against each word's nearest pronunciation.
    """

    words: int
    wrong_words: float
    phone_errors: float


class Guessing(NamedTuple):
    """A pronouncer, and a clause for the user that says how well it guesses, or why it does not."""

    pronouncer: Pronouncer
    verdict: str


def with_guessing(pronouncer: Pronouncer) -> Guessing:
    """Add a grapheme-to-phoneme model of the pronouncer's words, unless it fails on words that are held out."""
    words = pronouncer.spoken_words()
    if len(words) < FEWEST_WORDS:
        return Guessing(pronouncer, f"guessing pronunciations takes a lexicon of at least {FEWEST_WORDS} words")
    accuracy = held_out_accuracy(words)
    errors = f"{accuracy.phone_errors:.1%} phone errors on {accuracy.words} held-out words of the lexicon"
    if accuracy.phone_errors > MOST_PHONE_ERRORS:
        return Guessing(pronouncer, f"guessed pronunciations have {errors}, over the limit of {MOST_PHONE_ERRORS:.0%}")
    return Guessing(replace(pronouncer, g2p=G2p.fit(words)), f"guesses have {errors}")


def held_out_accuracy(words: Words) -> Accuracy:
    """Guess a tenth of the words, up to 2,000, with a model of the others."""
    stride = max(10, -(-len(words) // _MOST_HELD_OUT))
    held_out = {word: words[word] for word in sorted(words)[stride // 2 :: stride]}
    model = G2p.fit({word: variants for word, variants in words.items() if word not in held_out})
    wrong_words = errors = phones = 0
    for word, variants in held_out.items():
        guess = model.guess(word) if model else ()
        distance, length = min((_distance(variant, guess), len(variant)) for variant in variants)
        wrong_words += distance > 0
        errors += distance
        phones += length
    return Accuracy(len(held_out), wrong_words / len(held_out), errors / phones)


def _distance(truth: Phones, guess: Phones) -> int:
    alignment = align(list(map(str, truth)), list(map(str, guess)))
    return sum(kind != "C" for _, _, kind in alignment)
