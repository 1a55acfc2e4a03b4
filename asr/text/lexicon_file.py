"""Reads the lines of a lexicon file: Kaldi's three formats, the CMU dictionary's, or the Montreal Forced Aligner's.

A line has a word, then no number, one number or four numbers, and then phones. A phone may be a whole number too, as in
X-SAMPA, so the rest of the file decides what a whole number after the word is.
"""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from asr.errors import UserError
from asr.files import all_lines

MAX_BYTES = 256 * 2**20
MAX_PHONES_IN_A_WORD = 1000
_MOST_NUMBERS = 4
_LEAST_PROBABILITY = 0.01  # the Montreal Forced Aligner's floor, which stands in for a probability that rounded to 0
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+([eE][-+]?\d+)?|\d+[eE]-\d+)", re.ASCII)
_STARTS_A_NUMBER = re.compile(r"\s[-+.,\d]")
_CSV_ROW = re.compile(r'"\S+"[\s,;]+".*"$|\S+[,;]\d+[.,]\d+[,;]')
_COMMENT = re.compile(r"\s#\s.*")
# A spreadsheet's first row, such as "Word, Probability, Phones".
_TITLES = re.compile(
    r'"?(word|orthography|spelling|grapheme|token|entry)s?\b.*'
    r'\b(phone|phoneme|pron|pronunciation|transcription|ipa|arpabet|x-?sampa)s?"?',
    re.IGNORECASE,
)
_VARIANT_NUMBER = re.compile(r"(?<=.)\(\d+\)$")


class Weights(NamedTuple):
    """The numbers of one pronunciation, in the order of their columns.

    Attributes:
        probability: The probability of the pronunciation. Usually that of a word's likeliest one is about 1.
        silence_follows: The probability of a silence after it, or None if the lexicon gives none.
        after_silence: A factor on its probability where a silence precedes it.
        after_speech: A factor on its probability where none does.
    """

    probability: float = 1.0
    silence_follows: float | None = None
    after_silence: float = 1.0
    after_speech: float = 1.0


NO_WEIGHTS = Weights()


class _Line(NamedTuple):
    """A line without its comment. `numbers` holds the first of its `fields` that look like numbers."""

    number: int
    text: str
    word: str
    fields: list[str]
    numbers: list[str]

    @property
    def has_silence_columns(self) -> bool:
        if len(self.numbers) < _MOST_NUMBERS:
            return False
        has_own_columns = self.numbers == self.text.split("\t")[1:-1]
        return any(map(_FRACTION.fullmatch, self.numbers[1:])) or (has_own_columns and self.numbers[0] == "1")

    @property
    def has_probability_column(self) -> bool:
        return self.text.split("\t")[1:-1][:1] == self.numbers[:1]

    @property
    def surely_has_probability(self) -> bool:
        return bool(self.numbers) and (bool(_FRACTION.fullmatch(self.numbers[0])) or self.has_silence_columns)


def read_entries(path: Path) -> Iterator[tuple[str, list[str], Weights]]:
    """Yield the word, the phones and the weights of each line."""
    texts = all_lines(path, MAX_BYTES, "Leave out the words that neither the transcripts nor the language model have.")
    first = next(_lines(texts), None)
    if first and _TITLES.fullmatch(first.text):
        texts[first.number - 1] = ""
    with_numbers = _lines(filter(_STARTS_A_NUMBER.search, texts))  # which spares a plain lexicon a second parse
    example = next((line for line in with_numbers if line.surely_has_probability), None)
    are_all_ones = all(line.numbers[:1] == ["1"] and len(line.fields) > 1 for line in _lines(texts))
    has_probabilities = example is not None or are_all_ones
    has_tabs = example is not None and example.has_probability_column
    for line in _lines(texts):
        try:
            columns = _number_columns(line, has_tabs) if has_probabilities else []
            phones = line.fields[len(columns) :]
            _check_entry(line, phones)
            yield _VARIANT_NUMBER.sub("", line.word), phones, _weights(columns)
        except UserError as fault:
            raise UserError(f"{path}:{line.number}: {fault}") from None


def _lines(texts: Iterable[str]) -> Iterator[_Line]:
    for number, written in enumerate(texts, 1):
        text = _COMMENT.sub("", written.strip())
        if text and not text.startswith(";;;"):  # both kinds of comment are the CMU dictionary's
            word, *fields = text.split()
            yield _Line(number, text, word, fields, list(takewhile(_NUMBER.fullmatch, fields[:_MOST_NUMBERS])))


def _number_columns(line: _Line, has_tabs: bool) -> list[str]:
    """Return the fields that are no phones, in a file that has probabilities. With `has_tabs`, tabs set those off."""
    if line.has_silence_columns:
        return line.numbers
    if has_tabs and not line.numbers and line.text.count("\t") in (2, 1 + _MOST_NUMBERS) and line.fields:
        raise UserError(f"'{line.fields[0]}' stands in the column of probabilities, and is no number. Correct it.")
    # The Montreal Forced Aligner lets lines without a probability stand among the others.
    has_only_phones = has_tabs and line.text.split("\t")[:-1] == [line.word] and not line.surely_has_probability
    return [] if has_only_phones else line.numbers[:1]


def _check_entry(line: _Line, phones: list[str]) -> None:
    """Refuse a line without phones, or one from a related format such as lexicon_disambig.txt."""
    if not phones:
        raise UserError(f"'{line.word}' has no phones. Write a word, then its phones.")
    if _CSV_ROW.match(line.text):
        raise UserError("this is a row of a CSV file. Save the lexicon with tabs or spaces, and without quotes.")
    before_tab, tab, after_tab = line.text.partition("\t")
    phrase = before_tab.split()
    if tab and not after_tab.lstrip().startswith("#") and len(phrase) > 1 + len(line.fields) - len(phones):
        raise UserError(f"the word '{' '.join(phrase)}' holds a space. Join its parts, here and in the transcripts.")
    # After a number, a cell such as NaN would turn all further columns into phones.
    if fraction := next(filter(_FRACTION.fullmatch, phones if line.numbers else phones[:1]), None):
        raise UserError(
            f"{fraction} is not a phone. Before the phones, give no number, or the probability, or that and three "
            "numbers on silence."
        )
    if re.fullmatch(r"#\d+", phones[-1]):
        raise UserError(f"{phones[-1]} is a disambiguation symbol, not a phone. Give the lexicon without them.")
    if len(phones) > MAX_PHONES_IN_A_WORD:
        raise UserError(
            f"the pronunciation has {len(phones):,} phones, over the limit of {MAX_PHONES_IN_A_WORD:,}. "
            "Put each word on a line of its own."
        )


def _weights(columns: list[str]) -> Weights:
    if not columns:
        return NO_WEIGHTS
    values = [float(column.replace(",", ".")) for column in columns]
    for column, value in zip(columns[:2], values, strict=False):
        if not 0 <= value <= 1:
            raise UserError(f"the probability {column} is not between 0 and 1. Give neither counts nor logarithms.")
    probability = values[0] or _LEAST_PROBABILITY
    if len(values) == 1:
        return Weights(probability)
    _, silence_follows, after_silence, after_speech = values
    if not all(0 <= factor < math.inf for factor in (after_silence, after_speech)):
        raise UserError(f"the factors {columns[2]} and {columns[3]} must be finite and not negative.")
    if silence_follows == 1:
        silence_follows = 1 - _LEAST_PROBABILITY  # or the word could never run into the next one
    # In these columns, a 0 means that nothing was estimated.
    return Weights(probability, silence_follows or None, after_silence or 1.0, after_speech or 1.0)
