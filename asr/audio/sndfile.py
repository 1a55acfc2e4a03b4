"""Reading through a whole file and writing one with libsndfile, in bounded memory."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import soundfile
from numpy.typing import NDArray

from asr.files import atomic

BLOCK_SAMPLES = 2**17
TOLERANCE_SECONDS = 0.01  # by which a file may end before its stated length


class SequentialFile(soundfile.SoundFile):
    """A file that soundfile does not seek in after each read, which would restart MP3's decoder with a click."""

    def seekable(self) -> bool:
        return False


class _ForgivingFile(io.FileIO):
    """A file that keeps the error of a failed write for later, since it cannot be raised through libsndfile."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content)
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(content)


@contextmanager
def writing_audio(
    path: Path, sample_rate: int, channels: int, subtype: str, container: str
) -> Iterator[soundfile.SoundFile]:
    """Yield a new audio file, which takes the place of `path` once it is whole. A failed write raises its `OSError`.

    Left to itself, libsndfile reports a full disk like damaged audio, or not at all.
    """
    with atomic(path) as scratch, _ForgivingFile(scratch, "w+") as file:
        try:
            with soundfile.SoundFile(file, "w", sample_rate, channels, subtype, format=container) as audio:
                yield audio
        finally:
            if file.failure:
                raise file.failure


def read_blocks(file: soundfile.SoundFile, dtype: str) -> Iterator[NDArray]:
    """Yield the rest of an open file in blocks of shape (samples, channels)."""
    while len(block := file.read(BLOCK_SAMPLES, dtype, always_2d=True)):
        yield block


def read_windows(path: str, starts: range, length: int) -> Iterator[NDArray]:
    """Yield the float32 samples of a file in windows that do not overlap. Those past its end are left out."""
    with SequentialFile(path) as file:
        position = 0
        for start in starts:
            if file.format == "MP3":  # after a seek, its decoder may write complaints to standard error
                for skipped in range(position, start, BLOCK_SAMPLES):
                    file.read(min(BLOCK_SAMPLES, start - skipped), "int16")
            else:
                file.seek(start)
            window = file.read(length, "float32", always_2d=True)
            position = start + length
            if len(window):
                yield window


def count_samples(file: soundfile.SoundFile) -> int:
    """Decode the rest of an open file, and return the number of samples in each channel."""
    return sum(len(block) for block in read_blocks(file, "int16"))


def copy_as_flac(file: soundfile.SoundFile, copy: Path) -> int:
    """Decode the rest of an open file into a 16-bit FLAC file, and return the number of samples in each channel."""
    with writing_audio(copy, file.samplerate, file.channels, "PCM_16", "FLAC") as decoded:
        for block in read_blocks(file, "int16"):
            decoded.write(block)
        return int(decoded.frames)


def explain(error: soundfile.LibsndfileError) -> str:
    """Return libsndfile's reason for an error, without the file's name or a full stop."""
    return str(error.error_string).rstrip(".")
