"""Takes one recording out of a Kaldi archive, as `wav-copy` and ESPnet's kaldiio write them."""

import os
from pathlib import Path
from typing import BinaryIO

from asr.audio.byte_ranges import copy_bytes
from asr.audio.faults import AudioFault
from asr.files import atomic

_RIFF_HEADER_BYTES = 8  # which the size in that header does not count
_ANY_FORMAT = b"AUDIO"  # kaldiio's mark before a file such as FLAC. The width of its size and the size follow.
_MATRIX = b"\0B"


def extract(archive: str, offset: int, copy: Path) -> None:
    """Write the audio file that begins at a byte of an archive to `copy`. Raises `AudioFault` if none does."""
    try:
        file = open(archive, "rb")  # noqa: SIM115 (a failed write below is no fault of the archive)
    except OSError as error:
        raise AudioFault(f"cannot be read: {error.strerror}") from None
    with file:
        archive_bytes = os.fstat(file.fileno()).st_size
        if offset >= archive_bytes:
            raise AudioFault(f"the archive is cut short: it has only {archive_bytes} bytes")
        size = _seek_to_audio(file, offset)
        if file.tell() + size > archive_bytes:
            raise AudioFault(f"the archive is cut short: it lacks the end of these {size} bytes")
        with atomic(copy) as scratch, scratch.open("wb") as extracted:
            copy_bytes(file, extracted, size)


def _seek_to_audio(file: BinaryIO, offset: int) -> int:
    """Go to the first byte of the audio file in the entry at `offset`, and return that file's size."""
    file.seek(offset)
    mark = file.read(_RIFF_HEADER_BYTES)
    if mark.startswith(b"RIFF"):
        file.seek(offset)
        return _RIFF_HEADER_BYTES + int.from_bytes(mark[4:], "little")
    if mark.startswith(_ANY_FORMAT):
        file.seek(offset + len(_ANY_FORMAT))
        width = int.from_bytes(file.read(1))
        return int.from_bytes(file.read(width), "little")
    if mark.startswith(_MATRIX):
        raise AudioFault("the archive holds features there and no audio, so name the recordings that they were made of")
    raise AudioFault("no recording begins at that offset, so write the archive and its wav.scp anew, together")
