"""The pronunciations of words, with their probabilities."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from asr.errors import UserError
from asr.files import write_text
from asr.progress import warn
from asr.text.lexicon_file import NO_WEIGHTS, Weights, read_entries

MAX_PRONUNCIATIONS = 1000  # of one word; counting the phone n-gram takes time by their square
MAX_PHONES = 20_000  # the context tree has a cell for each pair of phones

_STRESS_MARK = re.compile(r"(?<=[^\W\d])[012]$")

Entry = tuple[str, list[str], Weights]


@dataclass(frozen=True)
class Lexicon:
    """The pronunciations of each word.

    Attributes:
        pronunciations: For each word, its pronunciations. Each is a list of phones.
        weights: The numbers of those pronunciations that have any, by the word and the phones.
    """

    pronunciations: dict[str, list[list[str]]]
    weights: dict[tuple[str, tuple[str, ...]], Weights] = field(default_factory=dict)

    @classmethod
    def of_entries(cls, entries: Iterable[Entry]) -> "Lexicon":
        """Gather words with their phones and weights. A repeated pronunciation keeps its likeliest weights."""
        lexicon = cls({})
        for word, phones, weights in entries:
            variants = lexicon.pronunciations.setdefault(word, [])
            if len(variants) == MAX_PRONUNCIATIONS:
                raise UserError(
                    f"the lexicon's word '{word}' is over the limit of {MAX_PRONUNCIATIONS:,} pronunciations. "
                    "Keep only its likeliest ones."
                )
            if phones not in variants or weights.probability > lexicon.weights_of(word, phones).probability:
                lexicon.weights.pop((word, tuple(phones)), None)
                if weights != NO_WEIGHTS:
                    lexicon.weights[word, tuple(phones)] = weights
            variants.append(phones)
        return lexicon

    @classmethod
    def read(cls, path: Path) -> "Lexicon":
        """Read a lexicon file, which has on each line a word, perhaps some probabilities, and the word's phones."""
        lexicon = cls.of_entries(read_entries(path))
        if not lexicon.pronunciations:
            raise UserError(f"{path} has no pronunciations. Write a word, then its phones, on each line.")
        if len(lexicon.phone_ids) > MAX_PHONES:
            raise UserError(
                f"{path} has {len(lexicon.phone_ids):,} different phones, over the limit of {MAX_PHONES:,}. "
                "Put a space between the phones of a word."
            )
        if title := lexicon._apparent_title():
            warn(f"{path}: no other word has the phones of the first entry, '{title}'. If that is a title, remove it")
        return lexicon

    def _apparent_title(self) -> str | None:
        """Return the first entry if it alone has its several phones, in a lexicon whose words share their phones."""
        entries = self.entries()
        word, phones, _ = next(entries)
        if len(phones) < 2 or len(self.phone_ids) >= sum(map(len, self.pronunciations.values())):
            return None
        own = set(phones)
        return " ".join([word, *phones]) if all(own.isdisjoint(others) for _, others, _ in entries) else None

    def write(self, path: Path) -> None:
        """Write a line for each pronunciation. Unless the lexicon has weights, that is Kaldi's lexicon.txt."""
        lines = []
        for word, phones, weights in self.entries():
            if not self.weights:
                lines.append(" ".join([word, *phones]))
                continue
            numbers = [weights.probability]
            if weights != Weights(weights.probability):
                numbers += [weights.silence_follows or 0.0, weights.after_silence, weights.after_speech]
            lines.append("\t".join([word, *map(str, numbers), " ".join(phones)]))
        write_text(path, "".join(f"{line}\n" for line in lines))

    def entries(self) -> Iterator[Entry]:
        """Yield the word, the phones and the weights of each pronunciation."""
        for word, variants in self.pronunciations.items():
            for phones in variants:
                yield word, phones, self.weights_of(word, phones)

    def without_stress(self) -> "Lexicon":
        """Return the lexicon with AH for each of AH0, AH1 and AH2, and likewise for other phones."""
        plain = {phone: _STRESS_MARK.sub("", phone) for phone in self.phone_ids}
        return Lexicon.of_entries(
            (word, [plain[phone] for phone in phones], weights) for word, phones, weights in self.entries()
        )

    def weights_of(self, word: str, phones: list[str]) -> Weights:
        return self.weights.get((word, tuple(phones)), NO_WEIGHTS)

    @property
    def content(self) -> object:
        """This is the whole lexicon as plain data, for fingerprints."""
        return list(self.entries()) if self.weights else self.pronunciations

    @cached_property
    def phone_ids(self) -> dict[str, int]:
        """This maps each phone to its id. Ids start at 1, because 0 is blank."""
        phones = {phone for variants in self.pronunciations.values() for variant in variants for phone in variant}
        return {phone: index for index, phone in enumerate(sorted(phones), 1)}

    def encode(self, text: str) -> list[int]:
        """Return the phone ids of a text, using each word's likeliest pronunciation, and of several the first."""
        return [self.phone_ids[phone] for word in text.split() for phone in self._likeliest(word)]

    def _likeliest(self, word: str) -> list[str]:
        return max(self.pronunciations[word], key=lambda phones: self.weights_of(word, phones).probability)
