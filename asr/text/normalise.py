"""Normalises users' transcripts. Training and scoring both see the result."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from asr.errors import check_choice
from asr.text.units import WORD_START

# Thai, Lao, Myanmar, Khmer, kana and Han, which are written without spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}]")
_TAG = re.compile(r"\[[^\s\[\]]+\]|<[^\s<>]+>|!(?i:sil)")
_NOT_SPOKEN = {"<s>", "</s>", "<eps>", "<blk>", "#0"}  # the graphs and the tokenizer reserve these
_SPOKEN_MARKS = "%&@#"
_JOINERS = "\u200c\u200d"  # Persian and Indic spelling needs them
_PUNCTUATION = "\0"  # stands for a punctuation mark, until it is known what replaces it


@dataclass(frozen=True)
class Normaliser:
    """Normalises a transcript when it is called with one.

    Attributes:
        unicode_form: The Unicode normal form, "NFKC" or "NFC", or "keep" to apply none.
        case: Whether text becomes "lower" or "upper" case, or "keep" to leave the case as it is.
        punctuation: Whether to "remove" or "keep" punctuation. Marks inside a word or number, and tags such as
            [noise], stay in either case.
    """

    unicode_form: str = "NFKC"
    case: str = "lower"
    punctuation: str = "remove"

    def __post_init__(self) -> None:
        check_choice("unicode_form", self.unicode_form, "NFKC", "NFC", "keep")
        check_choice("case", self.case, "lower", "upper", "keep")
        check_choice("punctuation", self.punctuation, "remove", "keep")

    def __call__(self, text: str) -> str:
        return " ".join(filter(None, (_normalise_word(self, word) for word in text.split())))


def is_unspaced(text: str) -> bool:
    """Return whether most of the text is in a script that has no spaces between words."""
    return 2 * len(_UNSPACED_LETTER.findall(text)) > len("".join(text.split()))


@cache
def _visible(character: str) -> str:
    """Drop a control or formatting character, and turn an invisible word separator into a space."""
    if character in (WORD_START, "\u200b"):
        return " "
    return "" if unicodedata.category(character) in ("Cc", "Cf", "Cs") and character not in _JOINERS else character


def _normalise_word(normaliser: Normaliser, word: str) -> str:
    if not (word.isascii() and word.isalpha()):
        return _normalise_any_word(normaliser, word)
    # Most words are plain ASCII letters, in which only the case can change.
    if normaliser.case == "keep":
        return word
    return word.lower() if normaliser.case == "lower" else word.upper()


def _normalise_any_word(normaliser: Normaliser, word: str) -> str:
    if normaliser.punctuation == "remove":
        word = re.sub(r"(?<=\w)[´‘`](?=\w)", "'", word)  # typed for an apostrophe
    word = _apply_unicode_form(normaliser, "".join(map(_visible, word)))
    if normaliser.case == "lower":
        word = word.replace("İ", "i").lower()  # Python would leave the dot as a character of its own
    elif normaliser.case == "upper":
        word = word.upper()
    parts = [part for part in _apply_unicode_form(normaliser, word).split() if part.lower() not in _NOT_SPOKEN]
    if normaliser.punctuation == "remove":
        parts = [piece for part in parts for piece in _without_punctuation(part) if piece.lower() not in _NOT_SPOKEN]
    return " ".join(parts)


def _apply_unicode_form(normaliser: Normaliser, word: str) -> str:
    if normaliser.unicode_form == "keep":
        return word
    return unicodedata.normalize(cast(Any, normaliser.unicode_form), word)


def _without_punctuation(word: str) -> list[str]:
    """Split a word at its punctuation. A tag such as [noise] stays whole."""
    tag = _TAG.fullmatch(word.rstrip(".,;:?!"))
    if tag:
        return [tag[0]]
    padded = " " + word.replace("’", "'") + " "
    marked = "".join(_keep_or_mark(*padded[index : index + 3]) for index in range(len(word)))
    # A space would pass for a word boundary in a script that has none.
    return re.sub(f"(?<=[{_UNSPACED}]){_PUNCTUATION}+(?=[{_UNSPACED}])", "", marked).replace(_PUNCTUATION, " ").split()


def _keep_or_mark(before: str, character: str, after: str) -> str:
    """Return a character as it is, unless it is punctuation that is neither spoken nor inside a word or number."""
    if unicodedata.category(character)[0] != "P" or character in _SPOKEN_MARKS:
        return character
    in_word = character in "'·׳״" and all(unicodedata.category(each)[0] in "LMN" for each in (before, after))
    in_number = character in ".,:/" and before.isdigit() and after.isdigit()
    return character if in_word or in_number else _PUNCTUATION
