"""The errors that say what is wrong with an audio file."""


class AudioFault(Exception):
    """An audio file cannot be used. The message gives the cause, and the caller adds the name of the file."""


class NoSamples(AudioFault):
    """The file is whole, but holds no samples."""

    def __init__(self, message: str = "empty: it has no samples") -> None:
        super().__init__(message)
