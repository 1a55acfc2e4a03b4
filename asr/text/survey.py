"""Finds the normalisation settings that suit a corpus, for those that a recipe leaves `auto`."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from asr.text.markers import shows_markers, without_markers
from asr.text.tags import TAG

# In Turkish and Azerbaijani, over a quarter of the small i's have no dot, and over half of the capital ones have one.
# A few Turkish names in another language stay far below this share.
_TURKIC_SHARE = 0.15


class TextSurvey(NamedTuple):
    """The values of `corpus.case`, `corpus.language` and `corpus.markers` that suit some transcripts."""

    case: str = "lower"
    language: str | None = None
    markers: str = "keep"


def survey_text(transcripts: Iterable[str]) -> TextSurvey:
    """Look through transcripts that have not been normalised, in one pass and without keeping them."""
    has_markers = has_capitals = has_small_letters = False
    letters: Counter[str] = Counter()
    for transcript in transcripts:
        has_markers = has_markers or shows_markers(transcript)
        if not has_small_letters and not (has_capitals and transcript.isupper()):
            spoken = TAG.sub(" ", without_markers(transcript, has_markers=True))
            has_capitals = has_capitals or spoken != spoken.lower()
            has_small_letters = spoken != spoken.upper()
        letters["i"] += transcript.count("i") + transcript.count("I")
        if not transcript.isascii():
            letters["ı"] += transcript.count("ı") + transcript.count("İ")
            letters["ə"] += transcript.count("ə") + transcript.count("Ə")
    return TextSurvey(
        case="upper" if has_capitals and not has_small_letters else "lower",
        language=_turkic_language(letters),
        markers="remove" if has_markers else "keep",
    )


def _turkic_language(letters: Counter[str]) -> str | None:
    """Return the language if its letters show that I and i are not a pair in it."""
    threshold = _TURKIC_SHARE * (letters["i"] + letters["ı"])
    if letters["ı"] <= threshold:
        return None
    return "az" if letters["ə"] > threshold else "tr"
