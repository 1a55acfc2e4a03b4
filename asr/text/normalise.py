"""Normalises users' transcripts. Training and scoring both see the result."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from asr.errors import SettingError, check_choice, check_range
from asr.text.markers import DETACHED_ENDING, without_markers
from asr.text.scripts import UNSPACED, careful_nfkc, case_converter
from asr.text.tags import cut_at_tags, is_tag
from asr.text.units import WORD_START

# Raise this when any text comes out differently, and keep the earlier rules: a run goes on with those that it began
# with, since its model has learnt their spellings.
TEXT_RULES = 2

_NOT_SPOKEN = {"<s>", "</s>", "<eps>", "<blk>", "#0"}  # the graphs and the tokenizer reserve these
_SPOKEN_MARKS = "%&@#"
_JOINERS = "\u200c\u200d"  # Persian and Indic spelling needs them
_PUNCTUATION = "\0"  # stands for a punctuation mark, until it is known what replaces it
_PUNCTUATION_WITHOUT_A_GAP = re.compile(f"(?<=[{UNSPACED}]){_PUNCTUATION}+(?=[{UNSPACED}])")
_ARMENIAN_INTONATION = re.compile("[\u055b\u055c\u055e]")  # these marks follow the stressed vowel, inside the word


@dataclass(frozen=True)
class Normaliser:
    """Normalises a transcript when it is called with one. docs/text.md has the rules.

    Attributes:
        unicode_form: The Unicode normal form, "NFKC" or "NFC", or "keep" to apply none.
        case: Whether text becomes "lower" or "upper" case, or "keep" to leave the case as it is.
        punctuation: Whether to "remove" or "keep" punctuation. Marks inside a word or number, and tags such as
            [noise], stay in either case.
        language: The code of the language whose case rules apply, or None for Unicode's default rules.
        markers: Whether to "remove" or "keep" those markers of TED-LIUM and GigaSpeech that other corpora use as tags.
        text_rules: The version of the rules. Version 1 knows no markers and no tag that touches a word, and its NFKC
            spares no letter.
    """

    unicode_form: str = "NFKC"
    case: str = "lower"
    punctuation: str = "remove"
    language: str | None = None
    markers: str = "keep"
    text_rules: int = TEXT_RULES

    def __post_init__(self) -> None:
        check_choice("unicode_form", self.unicode_form, "NFKC", "NFC", "keep")
        check_choice("case", self.case, "lower", "upper", "keep")
        check_choice("punctuation", self.punctuation, "remove", "keep")
        check_choice("markers", self.markers, "remove", "keep")
        check_range("text_rules", self.text_rules, 1, TEXT_RULES)
        if self.text_rules == 1 and self.markers == "remove":
            raise SettingError("markers", self.markers, f"keep, unless corpus.text_rules={TEXT_RULES}")
        case_converter(self.case, self.language)  # which checks the language

    def __call__(self, text: str) -> str:
        if self.text_rules > 1:
            text = without_markers(text, self.markers == "remove")
        convert_case = case_converter(self.case, self.language)
        # Most words are plain ASCII letters, in which only the case can change.
        words = (convert_case(word) if word.isascii() and word.isalpha() else self._word(word) for word in text.split())
        return " ".join(filter(None, words))

    def settings(self) -> dict[str, str]:
        """Return the settings for cache keys and reports. Under the first rules, the keys are those stored then."""
        values = {key: str(value) for key, value in vars(self).items() if value is not None}
        if self.text_rules == 1:
            del values["markers"], values["text_rules"]
        return values

    def _word(self, word: str) -> str:
        """Normalise what stands between two spaces. It may become several words, or none."""
        if self.punctuation == "remove":
            word = re.sub(r"(?<=\w)[´‘`](?=\w)", "'", word)  # typed for an apostrophe
        word = self._in_unicode_form("".join(map(_visible, word)))
        stretches = cut_at_tags(word) if self.text_rules > 1 else [word]
        cased = " ".join(map(self._in_case, stretches))
        parts = [part for part in self._in_unicode_form(cased).split() if part.lower() not in _NOT_SPOKEN]
        if self.punctuation == "remove":
            pieces = (piece for part in parts for piece in self._without_punctuation(part))
            parts = [piece for piece in pieces if piece.lower() not in _NOT_SPOKEN]
        return " ".join(parts)

    def _in_case(self, stretch: str) -> str:
        is_english_tag = stretch.isascii() and is_tag(stretch)  # under Turkish rules, [NOISE] would become [noıse]
        return case_converter(self.case, None if is_english_tag else self.language)(stretch)

    def _in_unicode_form(self, word: str) -> str:
        if self.unicode_form == "keep" or word.isascii():
            return word
        if self.unicode_form == "NFKC" and self.text_rules > 1:
            return careful_nfkc(word)
        return unicodedata.normalize(cast(Any, self.unicode_form), word)

    def _without_punctuation(self, word: str) -> list[str]:
        """Split a word at its punctuation. A tag such as [noise] stays whole."""
        bare = word.rstrip(".,;:?!")
        if is_tag(bare):
            return [bare]
        if self.text_rules > 1:
            if DETACHED_ENDING.fullmatch(bare):
                return [bare.replace("’", "'")]
            word = _ARMENIAN_INTONATION.sub("", word)
        padded = " " + word.replace("’", "'") + " "
        marked = "".join(_keep_or_mark(*padded[index : index + 3]) for index in range(len(word)))
        # A space would pass for a word boundary in a script that has none.
        return _PUNCTUATION_WITHOUT_A_GAP.sub("", marked).replace(_PUNCTUATION, " ").split()


@cache
def _visible(character: str) -> str:
    """Drop a control or formatting character, and turn an invisible word separator into a space."""
    if character in (WORD_START, "\u200b"):
        return " "
    return "" if unicodedata.category(character) in ("Cc", "Cf", "Cs") and character not in _JOINERS else character


def _keep_or_mark(before: str, character: str, after: str) -> str:
    """Return a character as it is, unless it is punctuation that is neither spoken nor inside a word or number."""
    if unicodedata.category(character)[0] != "P" or character in _SPOKEN_MARKS:
        return character
    in_word = character in "'·׳״" and all(unicodedata.category(each)[0] in "LMN" for each in (before, after))
    in_number = character in ".,:/" and before.isdigit() and after.isdigit()
    return character if in_word or in_number else _PUNCTUATION
