"""Noticing that a file was cut short, in the formats that libsndfile reads to their new end without complaint."""

import contextlib
import os

import av
import soundfile

from asr.audio import ffmpeg
from asr.audio.faults import AudioFault
from asr.audio.resized_file import ResizedFile

_UNKNOWN_FRAMES = 2**63 - 1  # what libsndfile reports for a FLAC file that was written to a pipe
_PLACEHOLDER_BYTES = 0x7FFF0000  # programs that write WAV to a pipe state a larger size than this in the header
_BEYOND_ANY_FILE_BYTES = 2**48
WAV_FORMATS = ("WAV", "WAVEX", "RF64")  # as libsndfile names them
_UNCOMPRESSED_SUBTYPES = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_STEP_BYTES = 2**14  # more than a block of any codec
_BUFFER_SECONDS = 0.1  # phones' recorders have been seen to lose up to 68 ms
_BUFFER_SHARE = 0.2  # of a file, which a short word can lose and still be understood
_OGG_PAGE_START = b"OggS\0"
_OGG_HEADER_BYTES = 27  # the last of them counts the page's segments, whose sizes follow
_MAX_OGG_PAGE_BYTES = 2**16
_OGG_SERIAL_NUMBER = slice(14, 18)


def check_header(path: str, file: soundfile.SoundFile) -> int | None:
    """Raise `AudioFault` if the header of an open file states no length, or more samples than the file holds.

    A WAV file may lack a recorder's last buffer. The length in its header is then returned, and otherwise None.
    """
    if file.frames == _UNKNOWN_FRAMES:
        raise AudioFault("its header gives no length, so encode it again, to a file and not to a pipe")
    stated = _stated_samples(path, file)
    if stated is not None and stated > file.frames:
        if _lacks_only_a_buffer(file, stated):
            return stated
        raise AudioFault(f"cut short: {file.frames} of {stated} samples")
    # libsndfile finds no length in W64's header, and counts a compressed block as whole even if it is cut.
    has_blocks = stated is not None and not file.subtype.startswith(_UNCOMPRESSED_SUBTYPES)
    if (file.format == "W64" or has_blocks) and _last_packet_is_cut(path):
        raise AudioFault("cut short: its last block is not whole")
    return None


def _lacks_only_a_buffer(file: soundfile.SoundFile, stated: int) -> bool:
    is_plain_wav = file.format in WAV_FORMATS and file.subtype.startswith(_UNCOMPRESSED_SUBTYPES)
    return is_plain_wav and stated - file.frames <= min(_BUFFER_SECONDS * file.samplerate, _BUFFER_SHARE * stated)


def check_decoded_caf(path: str, samples: int) -> None:
    """Raise `AudioFault` if FFmpeg has decoded fewer samples of a CAF file than its header states.

    libsndfile does not open a CAF file that has lost much of its data, and FFmpeg takes its length from its size.
    """
    stated = _stated_samples_by_libsndfile(path, _BEYOND_ANY_FILE_BYTES, samples)
    if stated is not None and stated > samples:
        raise AudioFault(f"cut short: {samples} of {stated} samples")


def _stated_samples(path: str, file: soundfile.SoundFile) -> int | None:
    if file.format == "NIST" or (file.format == "AU" and file.subtype.startswith("G72")):
        stated = _stated_samples_by_ffmpeg(path, file.samplerate)
        counts_all_channels = stated == file.frames * file.channels  # as some writers of SPHERE do
        return None if counts_all_channels else stated
    if file.format in ("WAV", "WAVEX", "AIFF", "AU"):
        return _stated_samples_by_libsndfile(path, _PLACEHOLDER_BYTES, file.frames)
    if file.format in ("RF64", "CAF"):
        return _stated_samples_by_libsndfile(path, _BEYOND_ANY_FILE_BYTES, file.frames)
    return None


def _stated_samples_by_libsndfile(path: str, ample_bytes: int, samples_present: int) -> int | None:
    """Return the length that libsndfile finds in the header when the file seems long enough to hold it.

    FFmpeg could not tell a cut file from one that was written to a pipe, and takes several times as long.
    """

    def samples_at(size: int) -> int:
        with ResizedFile(path, size) as longer_file, soundfile.SoundFile(longer_file) as file:
            return int(file.frames)

    with contextlib.suppress(soundfile.LibsndfileError):
        stated = samples_at(ample_bytes)
        # A length that follows the size of the file was not stated.
        if stated == samples_present or stated == samples_at(ample_bytes + _STEP_BYTES):
            return stated
    return None


def _stated_samples_by_ffmpeg(path: str, sample_rate: int) -> int | None:
    try:
        with ffmpeg.open_container(path) as container:
            seconds = ffmpeg.stated_seconds(path, container)
    except av.FFmpegError:  # libsndfile is more lenient about headers
        return None
    return None if seconds is None else round(seconds * sample_rate)


def _last_packet_is_cut(path: str) -> bool:
    try:
        with ffmpeg.open_container(path) as container:
            return any(packet.is_corrupt for packet in container.demux())
    except av.FFmpegError:
        return False


def check_ogg_ends_whole(path: str) -> None:
    """Raise `AudioFault` if an Ogg file ends inside a page, which both libsndfile and FFmpeg drop in silence."""
    page = _last_ogg_page(path)
    segment_count = page[_OGG_HEADER_BYTES - 1] if len(page) >= _OGG_HEADER_BYTES else 0
    body_start = _OGG_HEADER_BYTES + segment_count
    if len(page) < body_start + sum(page[_OGG_HEADER_BYTES:body_start]):
        raise AudioFault("cut short: its last page is not whole")


def is_chained_ogg(path: str) -> bool:
    """Tell whether an Ogg file ends in another stream than it begins with. libsndfile reads only the first."""
    with open(path, "rb") as file:
        first_page = file.read(_OGG_HEADER_BYTES)
    return first_page[_OGG_SERIAL_NUMBER] != _last_ogg_page(path)[_OGG_SERIAL_NUMBER]


def _last_ogg_page(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _MAX_OGG_PAGE_BYTES))
        return _OGG_PAGE_START + file.read().rpartition(_OGG_PAGE_START)[2]
