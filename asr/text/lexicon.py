"""Pronunciations, in the format of Kaldi's lexicon.txt or of the CMU dictionary."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from asr.errors import UserError
from asr.files import read_lines, write_text


@dataclass(frozen=True)
class Lexicon:
    pronunciations: dict[str, list[list[str]]]

    @classmethod
    def read(cls, path: Path) -> "Lexicon":
        pronunciations: dict[str, list[list[str]]] = {}
        for number, line in read_lines(path):
            if line.startswith(";;;"):
                continue
            word, *phones = re.sub(r"\s#\s.*", "", line).split()  # both kinds of comment are the CMU dictionary's
            if phones and re.fullmatch(r"\d*\.\d+(e-?\d+)?", phones[0]):
                raise UserError(f"{path}:{number}: {phones[0]} is a probability, not a phone. Remove that column.")
            if not phones:
                raise UserError(f"{path}:{number}: '{word}' has no phones. Write a word, then its phones.")
            pronunciations.setdefault(re.sub(r"(?<=.)\(\d+\)$", "", word), []).append(phones)
        if not pronunciations:
            raise UserError(f"{path} has no pronunciations. Write a word, then its phones, on each line.")
        return cls(pronunciations)

    def write(self, path: Path) -> None:
        entries = ([word, *phones] for word, variants in self.pronunciations.items() for phones in variants)
        write_text(path, "".join(" ".join(entry) + "\n" for entry in entries))

    @cached_property
    def phone_ids(self) -> dict[str, int]:
        """Ids start at 1, after blank."""
        phones = {phone for variants in self.pronunciations.values() for variant in variants for phone in variant}
        return {phone: index for index, phone in enumerate(sorted(phones), 1)}

    def encode(self, text: str) -> list[int]:
        """The phones of each word's first pronunciation."""
        return [self.phone_ids[phone] for word in text.split() for phone in self.pronunciations[word][0]]
