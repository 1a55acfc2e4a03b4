"""The limits by which a stream is divided into utterances. The command line reads them without importing torch."""

from asr.errors import check_range

PAUSE_SECONDS = 1.0  # by default, an utterance ends once no token has been emitted for this long
LONGEST_SECONDS = 30.0  # an utterance that lasts longer is ended between two of its words


def check_pause(name: str, seconds: float | None) -> None:
    """Raise `UserError` unless a pause of this length can end an utterance. None stands for no such pause."""
    check_range(name, seconds, 0.1, 10)
