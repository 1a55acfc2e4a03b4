"""The result of transcribing a recording."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    """A recognised word, with its times in the recording."""

    text: str
    start: float  # in seconds
    end: float
    confidence: float  # from 0 to 1
    attached: bool = False  # whether it follows the previous word without a space, as in Chinese
    channel: int | None = None  # counted from 0, if the transcript has words from several channels


def spell(words: Iterable[Word]) -> str:
    """Join words into a text, with a space before each word that is not attached."""
    return "".join(word.text if word.attached else f" {word.text}" for word in words).lstrip(" ")


@dataclass(frozen=True)
class Transcript:
    """The words of a recording, in order. Those of a call with a channel for each speaker come turn by turn."""

    words: tuple[Word, ...]
    duration: float  # of the recording, in seconds

    @property
    def text(self) -> str:
        return spell(self.words)

    def __str__(self) -> str:
        return self.text
