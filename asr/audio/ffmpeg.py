"""FFmpeg, through PyAV: the length that a container states, and decoding the formats that libsndfile cannot read."""

import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from asr.audio.faults import AudioFault, NoSamples
from asr.audio.resized_file import ResizedFile
from asr.audio.sndfile import writing_audio

MP3 = "mp3"
_OPTIONS = {
    # FFmpeg also knows playlists, which would make it open other files and addresses.
    "format_whitelist": f"aac,aiff,amr,asf,au,caf,flac,matroska,mov,{MP3},nistsphere,ogg,w64,wav",
    "max_probe_packets": "1",  # otherwise it searches 16-bit PCM for hidden DTS frames, which takes ten times as long
    "max_size": str(2**22),  # bytes in a packet of WAV or W64: a cut is noticed only if it falls inside a packet
}
_CODEC_DELAY_SECONDS = 0.15  # by which a whole lossy stream may fall short of the length that its container states
_EXTRA_BYTES = 16  # enough to change an estimate of the duration
_MAX_FLAC_CHANNELS = 8


def open_container(source: str | io.FileIO) -> InputContainer:
    """Open a file that has an audio stream. Raises `av.FFmpegError` or `AudioFault` if it is no such file."""
    # The prefix keeps a name with a colon from being taken for an address.
    name_or_file: Any = f"file:{source}" if isinstance(source, str) else source
    container = av.open(name_or_file, "r", container_options=_OPTIONS, metadata_errors="ignore")
    if not container.streams.audio:
        container.close()
        raise AudioFault("has no audio stream")
    return container


def stated_seconds(path: str, container: InputContainer) -> float | None:
    """Return the duration that the header of an open file states, or None if it states none."""
    seconds = _reported_seconds(container)
    # FFmpeg does not tell when it has only estimated the duration. An estimate changes with the size of the file.
    with ResizedFile(path, os.path.getsize(path) + _EXTRA_BYTES) as longer_file, open_container(longer_file) as longer:
        return seconds if _reported_seconds(longer) == seconds else None


def _reported_seconds(container: InputContainer) -> float | None:
    stream = container.streams.audio[0]
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if container.duration and len(container.streams) == 1:  # WebM states only the duration of its longest stream
        return container.duration / av.time_base
    return None


def decode_to_file(path: str, copy: Path) -> None:
    """Decode the first audio stream of a file into `copy`, in a format that libsndfile can seek in.

    Raises `AudioFault` if the stream is damaged or cut short.
    """
    with open_container(path) as container:
        _write_frames(_decoded_frames(path, container), copy)


def _write_frames(frames: Iterator[av.AudioFrame], copy: Path) -> None:
    first = next(frames, None)
    if first is None:
        raise NoSamples()
    channels = len(first.layout.channels)
    # Lossy codecs decode to floats, for which 16 bits are enough.
    has_24_bits = first.format.name.startswith("s32")
    subtype = "PCM_24" if has_24_bits else "PCM_16"
    container = "FLAC" if channels <= _MAX_FLAC_CHANNELS else "RF64"
    with writing_audio(copy, first.sample_rate, channels, subtype, container) as file:
        # Files that were joined may differ in sample rate or channels. Each part is converted to those of the first.
        for _, part in itertools.groupby(itertools.chain([first], frames), _frame_format):
            converter = av.AudioResampler("s32" if has_24_bits else "s16", first.layout, first.sample_rate)
            for frame in itertools.chain(part, [None]):
                for converted in converter.resample(frame):
                    file.write(np.reshape(converted.to_ndarray(), (-1, channels)))


def _frame_format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _decoded_frames(path: str, container: InputContainer) -> Iterator[av.AudioFrame]:
    """Yield the frames of the first audio stream, and then check that they were all that the header states."""
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise AudioFault("its codec cannot be decoded, so convert it to FLAC or WAV")
    is_mp3 = container.format.name == MP3
    decoded_seconds = 0.0
    last_timestamp = 0.0
    try:
        for packet in container.demux(stream):
            if packet.is_corrupt and not is_mp3:
                raise AudioFault(f"cut short or damaged after {decoded_seconds:.2f} s")
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if is_mp3:  # tags stand between and after the frames of MP3 files that were joined
                    continue
                raise
            for frame in frames:
                decoded_seconds += frame.samples / frame.sample_rate
                last_timestamp = frame.time or 0.0
                yield frame
    except av.FFmpegError as error:
        raise AudioFault(f"cut short or damaged after {decoded_seconds:.2f} s: {error.strerror}") from None
    stated = stated_seconds(path, container)
    # A recorder may leave gaps between timestamps, so that a whole stream has fewer samples than its duration.
    if stated is not None and max(decoded_seconds, last_timestamp) < stated - _CODEC_DELAY_SECONDS:
        raise AudioFault(f"cut short: {decoded_seconds:.2f} of {stated:.2f} s")
