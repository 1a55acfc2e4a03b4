"""Finds the audio that a WAV file holds beyond the length in its header, and writes a copy whose header is right.

A recorder that updates the header only now and then leaves such a file when it is stopped, and so does `cat`.
"""

import os
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

from asr.audio.byte_ranges import copy_bytes
from asr.audio.faults import AudioFault
from asr.files import atomic

_FILE_HEADER_BYTES = 12
_CHUNK_HEADER_BYTES = 8
_LARGEST_RIFF_BYTES = 2**32 - 1
_SPARE_SECONDS = 0.01  # less than this after the samples is padding
_TAIL_BYTES = 2**16  # at the end of a file, in which metadata is looked for
_BLOCK_BYTES = 2**20
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_METADATA = re.compile(rb"LIST|id3 |ID3[ \2\3\4]|cue |bext|iXML|_PMX|smpl|JUNK|APETAGEX")
_ID3V1_BYTES = 128


class _Wave(NamedTuple):
    """The header of one WAV file. Positions count from the start of the file on disk, which may hold several."""

    format: bytes  # the content of the chunk "fmt "
    start: int  # of the samples
    stated_bytes: int

    @property
    def stated_end(self) -> int:
        return self.start + self.stated_bytes

    @property
    def spare_bytes(self) -> float:
        bytes_per_second = _number(self.format[8:12])
        return _SPARE_SECONDS * bytes_per_second


def understates_length(path: str) -> bool:
    """Tell whether a file is a WAV file that holds more audio than its header states."""
    with open(path, "rb") as file:
        wave = _read_header(file, 0)
        if wave is None:
            return False
        end, next_wave = _what_follows(file, wave)
        return end > wave.stated_end or next_wave is not None


def states_no_samples(path: str) -> bool:
    """Tell whether a file is a WAV file whose header is still as it was before the first sample was recorded."""
    with open(path, "rb") as file:
        wave = _read_header(file, 0)
        return wave is not None and not wave.stated_bytes


def write_whole(path: str, copy: Path) -> None:
    """Write all audio of a WAV file to `copy`. Raises `AudioFault` if one WAV file cannot hold it."""
    with open(path, "rb") as file:
        first = wave = _read_header(file, 0)
        assert first is not None, "only a file that understates its length is copied"
        spans = []
        while wave is not None:
            if wave.format != first.format:
                raise AudioFault("holds several WAV files of different formats, end to end, so join them in an editor")
            end, next_wave = _what_follows(file, wave)
            spans.append((wave.start, end))
            wave = next_wave
        header = _header(first.format, sum(end - start for start, end in spans))
        with atomic(copy) as scratch, scratch.open("wb") as whole:
            whole.write(header)
            for start, end in spans:
                file.seek(start)
                copy_bytes(file, whole, end - start)


def _header(format_chunk: bytes, sample_bytes: int) -> bytes:
    padded_format = format_chunk + bytes(len(format_chunk) % 2)
    before_samples = b"WAVEfmt " + len(format_chunk).to_bytes(4, "little") + padded_format + b"data"
    riff_bytes = len(before_samples) + 4 + sample_bytes
    if riff_bytes > _LARGEST_RIFF_BYTES:
        raise AudioFault("holds more audio than its header states, and over WAV's 4 GiB, so convert it to FLAC")
    return b"RIFF" + riff_bytes.to_bytes(4, "little") + before_samples + sample_bytes.to_bytes(4, "little")


def _number(field: bytes) -> int:
    return int.from_bytes(field, "little")


def _read_at(file: BinaryIO, position: int, count: int) -> bytes:
    return os.pread(file.fileno(), count, position)


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _read_header(file: BinaryIO, position: int) -> _Wave | None:
    """Return the header of the WAV file that begins at a position, or None if none does."""
    signature = _read_at(file, position, _FILE_HEADER_BYTES)
    if signature[:4] not in (b"RIFF", b"RF64") or signature[8:] != b"WAVE":
        return None
    position += _FILE_HEADER_BYTES
    format_chunk = None
    long_size = None
    while _CHUNK_NAME.match(header := _read_at(file, position, _CHUNK_HEADER_BYTES)):
        name, size = header[:4], _number(header[4:])
        position += _CHUNK_HEADER_BYTES
        if name == b"data":
            return _Wave(format_chunk, position, size if long_size is None else long_size) if format_chunk else None
        if name == b"fmt ":
            format_chunk = _read_at(file, position, min(size, _TAIL_BYTES))
        if name == b"ds64":  # in which RF64 states its sizes
            long_size = _number(_read_at(file, position + 8, 8))
        position += size + size % 2
    return None


def _what_follows(file: BinaryIO, wave: _Wave) -> tuple[int, _Wave | None]:
    """Return where the samples of `wave` really end, and the header of any WAV file that was joined behind it."""
    size = _size(file)
    if size - wave.stated_end <= wave.spare_bytes:
        return min(size, wave.stated_end), None
    position = wave.stated_end
    if wave.stated_bytes % 2 and _read_at(file, position, 1) == b"\0":  # some writers leave this padding out
        position += 1
    has_metadata = False
    while (next_wave := _read_header(file, position)) is None and (after := _after_chunk(file, position)):
        has_metadata = True
        position = after
    if next_wave or _METADATA.match(_read_at(file, wave.stated_end, 9).removeprefix(b"\0")):
        return wave.stated_end, next_wave
    end = _start_of_last_metadata(file, position)
    # Loud samples can spell the header of one chunk by chance, but hardly that of one which reaches to the end.
    is_metadata = has_metadata and end - position <= wave.spare_bytes
    if is_metadata or end - wave.stated_end <= wave.spare_bytes or _is_all_zeros(file, position, end):
        return wave.stated_end, None
    return end, None


def _after_chunk(file: BinaryIO, position: int) -> int | None:
    """Return the position after the chunk that begins here, or None if no whole chunk does."""
    header = _read_at(file, position, _CHUNK_HEADER_BYTES)
    size = _number(header[4:])
    end = position + _CHUNK_HEADER_BYTES + size
    return end + size % 2 if _CHUNK_NAME.match(header) and end <= _size(file) else None


def _start_of_last_metadata(file: BinaryIO, earliest: int) -> int:
    """Return where the chunks or the tag at the end of a file begin, or its size if it ends in neither."""
    end = _size(file)
    if end - _ID3V1_BYTES >= earliest and _read_at(file, end - _ID3V1_BYTES, 3) == b"TAG":
        end -= _ID3V1_BYTES
    first = max(earliest, end - _TAIL_BYTES)
    for match in _METADATA.finditer(_read_at(file, first, _TAIL_BYTES)):
        position: int | None = first + match.start()
        while position is not None and position < end:
            position = _after_chunk(file, position)
        if position is not None:
            return first + match.start()
    return end


def _is_all_zeros(file: BinaryIO, start: int, end: int) -> bool:
    """Tell whether a stretch is space that a recorder has reserved, and has not used."""
    blocks = (_read_at(file, at, min(_BLOCK_BYTES, end - at)) for at in range(start, end, _BLOCK_BYTES))
    return not any(block.strip(b"\0") for block in blocks)
