"""What the world's scripts need of case conversion and of Unicode's normal forms."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache

from asr.errors import SettingError

# Thai, Lao, Myanmar, Khmer, kana and Han, which are written without spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")

# NFKC takes these for typographic variants, but their languages are misspelt without them.
_LETTERS_THAT_NFKC_BREAKS = re.compile(
    "(["
    "\u0e33\u0eb3\u0edc\u0edd"  # the vowel AM of Thai and Lao, and Lao's HO NO and HO MO
    "\u0587"  # Armenian's EV
    "\u0675-\u0678"  # Kazakh's vowels with a high hamza
    "\u3131-\u318e"  # Korean's single letters, which would fuse into syllables
    "\u02b0-\u02b8\u02e0-\u02e4\u207f\u2d6f"  # raised letters, as in kʷ and Hokkien's aⁿ
    "])"
)
# AM as it is often typed: a ring, perhaps a tone mark, and AA. It looks the same as the one letter.
_THAI_AM_IN_PARTS = re.compile("\u0e4d([\u0e48-\u0e4b]?)\u0e32")
_LAO_AM_IN_PARTS = re.compile("\u0ecd([\u0ec8-\u0ecb]?)\u0eb2")
_LANGUAGE_TAG = re.compile(r"([A-Za-z]{2,3})([-_][A-Za-z0-9]{1,8})*")


def is_unspaced(text: str) -> bool:
    """Return whether most of the text is in a script that has no spaces between words."""
    return 2 * len(_UNSPACED_LETTER.findall(text)) > len("".join(text.split()))


def careful_nfkc(text: str) -> str:
    """Return the text in NFKC, except for the letters that this form would break."""
    parts = _LETTERS_THAT_NFKC_BREAKS.split(text)
    parts[::2] = [unicodedata.normalize("NFKC", part) for part in parts[::2]]
    text = _THAI_AM_IN_PARTS.sub("\\1\u0e33", "".join(parts))
    return _LAO_AM_IN_PARTS.sub("\\1\u0eb3", text)


@cache
def case_converter(case: str, language: str | None) -> Callable[[str], str]:
    """Return the function that puts text into "lower" or "upper" case, or that will "keep" its case.

    With a language, the rules are ICU's for that language. Raises `SettingError` if `language` is no language code.
    """
    if language is None:
        converters: dict[str, Callable[[str], str]] = {"keep": str, "lower": _lower, "upper": str.upper}
        return converters[case]
    import icu  # which maps 40 MB of tables, and which most runs do not need

    locale = icu.Locale(_language_code(language))
    if case == "lower":
        return lambda text: str(icu.UnicodeString(_without_capital_dotted_i(text)).toLower(locale))
    if case == "upper":
        return lambda text: str(icu.UnicodeString(text).toUpper(locale))
    return str


def _lower(text: str) -> str:
    return _without_capital_dotted_i(text).lower()


def _without_capital_dotted_i(text: str) -> str:
    return text.replace("İ", "i")  # outside Turkic languages, Unicode's lower case has the dot as a further character


def _language_code(tag: str) -> str:
    """Return ICU's code of the language in a tag such as "tr", "tur" or "az-Latn-AZ"."""
    import icu

    match = _LANGUAGE_TAG.fullmatch(tag)
    code = icu.Locale.createCanonical(match[1].lower()).getLanguage() if match else ""
    # ICU lists every code of two letters, but only some hundreds of the thousands that have three.
    if len(code) != 3 and code not in icu.Locale.getISOLanguages():
        raise SettingError("language", tag, "an ISO 639 language code such as tr, az or en-GB, or null")
    return str(code)
