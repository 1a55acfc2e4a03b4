"""Writes a transcript as text, JSON, CTM or SRT. Each writer returns whole lines."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from asr.inference.transcript import Transcript, Word, spell

FORMAT = 1  # of the JSON

# A cue is one subtitle of an SRT file.
_LINE_CHARACTERS = 42
_CUE_LINES = 2
_CUE_SECONDS = 6.0
_PAUSE_SECONDS = 0.7  # a pause of this length starts a new cue
_LINGER_SECONDS = 0.5  # a cue stays on the screen this long after its last word


class NamedFile(NamedTuple):
    """An audio file, and the name under which its results appear."""

    path: Path
    name: str

    @classmethod
    def by_stem(cls, path: Path) -> "NamedFile":
        return cls(path, path.stem)

    @property
    def id(self) -> str:
        """The name on one line, and with bytes that are not UTF-8 as escapes."""
        return re.sub(r"[^\S ]", " ", _printable(self.name))

    @property
    def ctm_id(self) -> str:
        """The name as a single CTM field, which does not start a comment."""
        return re.sub(r"\s|^;", "_", self.id)


def _printable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _text(file: NamedFile, transcript: Transcript) -> str:
    return f"{file.id} {transcript.text}\n" if transcript.words else f"{file.id}\n"


def json_line(file: NamedFile, transcript: Transcript, **more: object) -> str:
    """Return a transcript as a line of JSON, with any further entries."""
    words = [
        {"word": word.text, "start": word.start, "end": word.end, "confidence": round(word.confidence, 4)}
        | ({} if word.channel is None else {"channel": word.channel})
        for word in transcript.words
    ]
    record = {"format": FORMAT, "id": file.id, "file": _printable(str(file.path)), "duration": transcript.duration}
    return json.dumps(record | {"text": transcript.text, "words": words} | more, ensure_ascii=False) + "\n"


def _ctm(file: NamedFile, transcript: Transcript) -> str:
    # NIST counts channels from 1, and sclite wants each one's words together.
    return "".join(
        f"{file.ctm_id} {(word.channel or 0) + 1} {word.start:.3f} {word.end - word.start:.3f} {word.text} "
        f"{word.confidence:.4f}\n"
        for word in sorted(transcript.words, key=lambda word: word.channel or 0)
    )


def _srt(file: NamedFile, transcript: Transcript) -> str:
    cues = sorted(_cues(transcript.words), key=lambda cue: cue[0].start)
    # A cue gives way to the next, unless that is another speaker's and interrupts it.
    limits = [
        following[0].start if following[0].channel == cue[0].channel else max(following[0].start, cue[-1].end)
        for cue, following in pairwise(cues)
    ]
    limits.append(transcript.duration)
    return "".join(
        f"{number}\n{_clock(cue[0].start)} --> {_clock(min(cue[-1].end + _LINGER_SECONDS, limit))}\n"
        + "".join(f"{_without_markup(line)}\n" for line in _lines(cue))
        + "\n"
        for number, (cue, limit) in enumerate(zip(cues, limits, strict=False), 1)
    )


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Group words into subtitles."""
    cue: list[Word] = []
    for word in words:
        if cue and (
            word.channel != cue[-1].channel
            or word.start - cue[-1].end >= _PAUSE_SECONDS
            or word.end - cue[0].start > _CUE_SECONDS
            or len(_lines([*cue, word])) > _CUE_LINES
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _lines(words: Sequence[Word]) -> list[str]:
    unspaced = any(word.attached for word in words)
    width = _LINE_CHARACTERS // 2 if unspaced else _LINE_CHARACTERS  # such scripts' characters are twice as wide
    return textwrap.wrap(spell(words), width, break_long_words=unspaced, break_on_hyphens=False)


def _without_markup(line: str) -> str:
    """Escape what players would take as markup, such as <i> or a brace, or as a cue's times, such as -->."""
    return re.sub(r"&(?=#?\w+;)", "&amp;", line).translate({ord("<"): "&lt;", ord(">"): "&gt;", ord("{"): "&#123;"})


def _clock(seconds: float) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{thousandths:03}"


WRITERS: dict[str, Callable[[NamedFile, Transcript], str]] = {
    "text": _text,
    "json": json_line,
    "ctm": _ctm,
    "srt": _srt,
}
