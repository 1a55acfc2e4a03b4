"""The markers that TED-LIUM and GigaSpeech put into their transcripts. None of them is speech.

Most are unmistakable, and are taken out of any text. The others, such as <unk>, mean something in other corpora, so
they go only from a text that is known to have markers.
"""

import re

UNSCORED = "ignore_time_segment_in_scoring"
_UNSCORED = re.compile(UNSCORED, re.IGNORECASE)
_PUNCTUATION = {"comma": ",", "period": ".", "questionmark": "?", "exclamationpoint": "!"}
_PUNCTUATION_TAG = re.compile(f"<({'|'.join(_PUNCTUATION)})>", re.IGNORECASE | re.ASCII)
_NO_SPEECH = re.compile(r"<(?:music|noise|other)>", re.IGNORECASE)  # in GigaSpeech, each is a whole transcript
_UNKNOWN = re.compile("<unk>", re.IGNORECASE)
_FILLER = re.compile(r"\{([A-Za-z_]+)\}")
_ANNOTATION = re.compile(
    r"""
      (?i:<sil>)
    | (?<=[A-Za-z'])\([2-9]\)(?!\S)            # the number of a pronunciation: the(2)
    | ^<(?:o,f\d,\w+|F\d_[MF]|NA)>             # the label of an STM line: <o,f0,male>
    | (?<!\S)\([^\s()]+-[\d.]+-[\d.]+-F\d_[MF]-\w+\)$   # the segment's name: (Talk_2010-16.13-24.16-F0_M-S1)
    """,
    re.VERBOSE,
)
_MAY_HOLD_ONE = re.compile(r"[<{(_'’](?<!\S['’])")  # a quick test, which most transcripts fail

_ENDINGS = "s|t|d|m|re|ve|ll"
DETACHED_ENDING = re.compile(f"['’](?:{_ENDINGS})", re.IGNORECASE)
_ANY_CONTRACTION = re.compile(rf"(?<=\w) +(?=['’](?:{_ENDINGS})(?![\w'’]))|(?<=\b[odl]) +(?=['’]\w)", re.IGNORECASE)
# In Dutch, 's, 't and 'm are words of their own. So without other signs, only these English words take an ending.
_ENGLISH_CONTRACTION = re.compile(
    r"""
    \b(
        (?:i|you|he|she|it|they|who|what|that|there|here|where|how|let)(?=\ +['’](?:s|d)\b)
      | we(?=\ +['’]d\b)
      | i(?=\ +['’]m\b)
      | [a-z]+(?=\ +['’](?:re|ve|ll)\b)
      | (?:ai|are|ca|could|did|do|does|had|has|have|is|must|need|should|was|were|wo|would)n(?=\ +['’]t\b)
      | o(?=\ +['’]clock\b)
      | ma(?=\ +['’]am\b)
    )\ +(?=['’][a-z]+(?![\w'’-]))
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_unscored(text: str) -> bool:
    """Return whether a transcript marks its audio as not transcribed, which is not the same as silent."""
    return _UNSCORED.search(text) is not None


def shows_markers(text: str) -> bool:
    """Return whether a transcript has a marker that gives it away as TED-LIUM's or GigaSpeech's."""
    if not _MAY_HOLD_ONE.search(text):
        return False
    if is_unscored(text) or _PUNCTUATION_TAG.search(text):
        return True
    if _FILLER.search(text) and _ANNOTATION.search(text):  # as in TED-LIUM's releases 1 and 2
        return True
    return bool(_UNKNOWN.search(text) and _ENGLISH_CONTRACTION.search(text))  # as in its release 3


def without_markers(text: str, has_markers: bool) -> str:
    """Take the markers out of a transcript, and join the contractions that TED-LIUM writes apart, such as "it 's".

    GigaSpeech's <COMMA> and its like become punctuation marks. `has_markers` says that the text is known to follow
    either corpus. Otherwise <unk> and <noise> stay, and {noise} becomes the tag [noise].
    """
    if not _MAY_HOLD_ONE.search(text):
        return text
    text = " ".join(text.split())
    if is_unscored(text) or _NO_SPEECH.fullmatch(text):
        return ""
    text = _ANNOTATION.sub(" ", text)
    text = _with_punctuation_marks(text)
    text = _ENGLISH_CONTRACTION.sub(r"\1", text)
    if not has_markers:
        return _FILLER.sub(r"[\1]", text)
    text = _ANY_CONTRACTION.sub("", text)
    for marker in _NO_SPEECH, _UNKNOWN, _FILLER:
        text = marker.sub(" ", text)
    return text


def _with_punctuation_marks(text: str) -> str:
    *parts, last = _PUNCTUATION_TAG.split(text)
    stretches = zip(parts[::2], parts[1::2], strict=True)
    return "".join(f"{words.rstrip()}{_PUNCTUATION[name.lower()]} " for words, name in stretches) + last
