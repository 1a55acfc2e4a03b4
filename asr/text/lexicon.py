"""Pronunciations, in the format of Kaldi's lexicon.txt or of the CMU dictionary."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from asr.errors import UserError
from asr.files import read_lines, write_text


def _check_entry(where: str, line: str, word: str, phones: list[str]) -> None:
    """Refuse a line without phones, or one from a related format such as lexiconp.txt."""
    if not phones:
        raise UserError(f"{where}: '{word}' has no phones. Write a word, then its phones.")
    if re.fullmatch(r"\d*[.,]\d+(e-?\d+)?|\d+e-\d+", phones[0]):
        raise UserError(f"{where}: {phones[0]} is a probability, not a phone. Remove that column.")
    if re.fullmatch(r"#\d+", phones[-1]):
        raise UserError(
            f"{where}: {phones[-1]} is a disambiguation symbol, not a phone. Give the lexicon without them."
        )
    phrase = re.fullmatch(r"(\S+( +\S+)+) *\t\s*[^\s#].*", line)
    if phrase:
        raise UserError(f"{where}: the word '{phrase[1]}' holds a space. Join its parts, here and in the transcripts.")


@dataclass(frozen=True)
class Lexicon:
    """The pronunciations of each word. A pronunciation is a list of phones."""

    pronunciations: dict[str, list[list[str]]]

    @classmethod
    def read(cls, path: Path) -> "Lexicon":
        """Read a lexicon file, which has a word and then its phones on each line."""
        pronunciations: dict[str, list[list[str]]] = {}
        for number, line in read_lines(path):
            if line.startswith(";;;"):
                continue
            word, *phones = re.sub(r"\s#\s.*", "", line).split()  # both kinds of comment are the CMU dictionary's
            _check_entry(f"{path}:{number}", line, word, phones)
            pronunciations.setdefault(re.sub(r"(?<=.)\(\d+\)$", "", word), []).append(phones)
        if not pronunciations:
            raise UserError(f"{path} has no pronunciations. Write a word, then its phones, on each line.")
        if all(len(phones) > 1 and phones[0] == "1" for variants in pronunciations.values() for phones in variants):
            raise UserError(f"{path}: the 1 on every line is a probability, not a phone. Remove that column.")
        return cls(pronunciations)

    def write(self, path: Path) -> None:
        entries = ([word, *phones] for word, variants in self.pronunciations.items() for phones in variants)
        write_text(path, "".join(" ".join(entry) + "\n" for entry in entries))

    @cached_property
    def phone_ids(self) -> dict[str, int]:
        """This maps each phone to its id. Ids start at 1, because 0 is blank."""
        phones = {phone for variants in self.pronunciations.values() for variant in variants for phone in variant}
        return {phone: index for index, phone in enumerate(sorted(phones), 1)}

    def encode(self, text: str) -> list[int]:
        """Return the phone ids of a text, using each word's first pronunciation."""
        return [self.phone_ids[phone] for word in text.split() for phone in self.pronunciations[word][0]]
