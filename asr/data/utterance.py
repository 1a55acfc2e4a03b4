"""The record of one utterance, which training and decoding read in place of a lhotse cut."""

from dataclasses import dataclass

SETS = ("train", "dev", "test")


@dataclass(frozen=True, slots=True)
class Utterance:
    """A transcript, and the stretch of an audio file in which it is spoken."""

    id: str
    text: str
    speaker: str  # the utterance's id if the corpus names no speaker
    audio: str  # the path of the audio file
    start: float  # in seconds
    duration: float  # in seconds
    channel: int = 0
