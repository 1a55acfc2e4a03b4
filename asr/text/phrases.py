"""Reads lists of hotwords, and finds the phrases that a tokenizer's units cannot spell."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from asr.errors import UserError
from asr.files import read_lines
from asr.text.scripts import UNSPACED, careful_nfkc
from asr.text.units import UNKNOWN, WORD_START, Units

MOST_PHRASES = 100_000
MOST_CHARACTERS = 100

UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")
_IDLE_SPACE = re.compile(f"(?<=[ {UNSPACED}]) +")
_OWN_BONUS = re.compile(r"\s:[-+]?[\d.]+$")
CELL_MARKS = '",; \t'  # which a spreadsheet or a typed list leaves around a phrase


def read_phrases(path: Path) -> list[str]:
    """Read a file with a phrase on each line."""
    phrases = []
    for number, line in read_lines(path):
        phrase = line.strip(CELL_MARKS)
        if "\t" in phrase or _OWN_BONUS.search(phrase):
            raise UserError(
                f"{path}:{number}: a line must hold one phrase, with no further column or score. "
                "decode.hotword_bonus sets the bonus of all phrases."
            )
        if len(phrase) > MOST_CHARACTERS:
            raise UserError(f"{path}:{number}: is over {MOST_CHARACTERS} characters. Put each phrase on its own line.")
        if phrase:
            phrases.append(phrase)
        if len(phrases) > MOST_PHRASES:
            raise UserError(f"{path} has over {MOST_PHRASES:,} phrases. For so many, use an n-gram: lm.corpus.")
    return phrases


def checked_phrases(phrases: Iterable[str]) -> list[str]:
    """Return the phrases that a program gave as a list without blank ones, or raise `UserError`."""
    if isinstance(phrases, str | bytes) or not isinstance(phrases, Iterable):
        raise UserError('hotwords must be a list of phrases, such as ["New York"]. For a file, set decode.hotwords.')
    checked = []
    for phrase in phrases:
        if not isinstance(phrase, str) or len(phrase) > MOST_CHARACTERS:
            raise UserError(f"hotwords: {phrase!r:.60} is not a text of at most {MOST_CHARACTERS} characters")
        if phrase.strip():
            checked.append(phrase.strip())
        if len(checked) > MOST_PHRASES:
            raise UserError(f"hotwords: there are over {MOST_PHRASES:,} phrases. For so many, use an n-gram.")
    return checked


def folded(text: str) -> str:
    """Return a phrase or a token as they are compared: without case, and with only the spaces that part words."""
    plain = careful_nfkc(text).replace("’", "'").replace(WORD_START, " ")
    caseless = plain.replace("İ", "i").upper().casefold()  # this also joins Turkish's dotted and dotless i
    return _IDLE_SPACE.sub("", re.sub(r"\s", " ", caseless))


@lru_cache(4)
def token_texts(units: Units) -> list[str]:
    """Return each token's folded text. Blank and <unk> have none, and a whole word also ends with a space."""
    ending = " " if units.kind == "word" else ""
    return [""] * (UNKNOWN + 1) + [folded(symbol + ending) for symbol in units.symbols[UNKNOWN + 1 :]]


def unspellable(phrases: Iterable[str], units: Units) -> list[str]:
    """Return the phrases that no sequence of the units spells, in any case."""
    pieces = {text.strip() for text in token_texts(units)}

    def is_spelt(word: str) -> bool:
        if units.kind == "word" and not UNSPACED_LETTER.search(word):
            return word in pieces
        reached = [0]
        for end in range(1, len(word) + 1):
            if any(word[start:end] in pieces for start in reversed(reached)):
                reached.append(end)
        return reached[-1] == len(word)

    return [phrase for phrase in phrases if not all(map(is_spelt, folded(phrase).split()))]
