"""Reading all of an MP3 file. FFmpeg finds its frames and its stated length, and libsndfile decodes the samples.

libsndfile stops at the length in the file's header, which covers only the first of several files that were joined.
Without a header, it stops at a length that it guesses from the size of the first frame.
"""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from asr.audio import ffmpeg
from asr.audio.byte_ranges import copy_bytes
from asr.audio.faults import AudioFault
from asr.audio.sndfile import SequentialFile, copy_as_flac, count_samples

_MAX_FRAME_SAMPLES = 1152
_PADDING_SAMPLES = 4 * _MAX_FRAME_SAMPLES  # that an encoder adds, and that the length in its header leaves out
_TAG_BYTES = 512  # that may follow the last frame. With more, libsndfile may warn each time that it opens the file.
_TOLERANCE_SECONDS = 0.005  # by which the samples may fall short of the length in the header
_FRAME_START = b"\xff"
_MAX_FRAME_BYTES = 1441
_HEADER_NAME = re.compile(rb"(Xing|Info)\0\0\0")
_HEADER_BYTES = 64  # at the start of a frame, within which a header has its name
_LOWEST_BIT_RATE = 8000  # the encoder raises this to the lowest that the sample rate allows


class _Frames(NamedTuple):
    samples: int  # in all frames, with the encoder's padding
    start: int  # the position in the file of the first frame
    end: int  # the position in the file after the last frame


def make_readable(path: str, container: InputContainer, copy: Path) -> int | None:
    """Return the number of samples if libsndfile reads all of the file. Otherwise decode it to `copy`, and return None.

    Raises `AudioFault` if the file ends before the length that its header states.
    """
    frames = _measure_frames(container)
    samples = _length_in_place(path, container, frames)
    if samples is None:
        is_layer_three = container.streams.audio[0].codec_context.name.startswith("mp3")
        if not is_layer_three or _decode_frames(path, container, frames, copy) < frames.samples - _PADDING_SAMPLES:
            ffmpeg.decode_to_file(path, copy)  # libsndfile also stops where the sample rate or the channels change
    return samples


def _measure_frames(container: InputContainer) -> _Frames:
    stream = container.streams.audio[0]
    ticks = 0
    start = None
    end = 0
    for packet in container.demux(stream):
        if not bytes(packet).startswith(_FRAME_START):  # FFmpeg also makes packets of tags
            continue
        if start is None:
            start = packet.pos
        ticks += packet.duration or 0
        end = (packet.pos or 0) + packet.size
    return _Frames(round(ticks * (stream.time_base or 0) * stream.sample_rate), start or 0, end)


def _length_in_place(path: str, container: InputContainer, frames: _Frames) -> int | None:
    """Return the number of samples, or None if libsndfile would not read all of them."""
    stream = container.streams.audio[0]
    stated_seconds = ffmpeg.stated_seconds(path, container)
    if stated_seconds is None:
        # Only an encoder's header sets a start time. FFmpeg distrusts its length if other files were joined behind.
        return None if stream.start_time else _length_without_header(path, frames)
    stated = round(stated_seconds * stream.sample_rate)
    cut_short = AudioFault(f"cut short or damaged: it ends before the {stated_seconds:.2f} s of its header")
    if frames.samples < stated - _MAX_FRAME_SAMPLES:
        raise cut_short
    if frames.samples > stated + _PADDING_SAMPLES or os.path.getsize(path) - frames.end > _TAG_BYTES:
        return None
    with SequentialFile(path) as file:
        if abs(file.frames - stated) > _PADDING_SAMPLES:  # a kind of header that libsndfile does not know
            return None
        if count_samples(file) < file.frames - _TOLERANCE_SECONDS * file.samplerate:
            raise cut_short
        return int(file.frames)


def _length_without_header(path: str, frames: _Frames) -> int | None:
    with SequentialFile(path) as file:
        samples = count_samples(file)
        stopped_at_guess = samples >= file.frames and not _has_header_before(path, frames.start + _HEADER_BYTES)
    # libsndfile drops a last frame that is not whole.
    needed = frames.samples if stopped_at_guess else frames.samples - _PADDING_SAMPLES
    return samples if samples >= needed else None


def _has_header_before(path: str, position: int) -> bool:
    """Tell whether an encoder's header lies just before a position. FFmpeg overlooks one that follows padding."""
    with open(path, "rb") as file:
        file.seek(max(0, position - _MAX_FRAME_BYTES))
        return _HEADER_NAME.search(file.read(position - file.tell())) is not None


def _decode_frames(path: str, container: InputContainer, frames: _Frames, copy: Path) -> int:
    """Decode a file's frames to `copy` with libsndfile, and return the number of samples.

    They are put behind the smallest possible frame, from which libsndfile never guesses too short a length. FFmpeg's
    decoder would round differently, and a stored run knows its data by the checksum of the copy.
    """
    silent_frame, frame_samples = _smallest_silent_frame(container.streams.audio[0])
    with tempfile.TemporaryFile() as padded, open(path, "rb") as original:
        padded.write(silent_frame)
        if _has_header_before(path, frames.start):  # it is a frame too, and decodes to silence
            padded.write(silent_frame)
        original.seek(frames.start)
        copy_bytes(original, padded, frames.end - frames.start)
        padded.seek(0)
        with SequentialFile(padded) as file:
            file.read(frame_samples)
            return copy_as_flac(file, copy)


def _smallest_silent_frame(like: av.AudioStream) -> tuple[bytes, int]:
    """Encode one frame of silence with the sample rate and channels of a stream. Returns its bytes and its samples."""
    encoder = av.CodecContext.create("libmp3lame", "w")
    assert isinstance(encoder, av.AudioCodecContext)
    encoder.sample_rate = like.sample_rate
    encoder.layout = like.layout
    encoder.format = "s16p"
    encoder.bit_rate = _LOWEST_BIT_RATE
    zeros = np.zeros((like.channels, _MAX_FRAME_SAMPLES), np.int16)
    silence = av.AudioFrame.from_ndarray(zeros, "s16p", like.layout)
    silence.sample_rate = like.sample_rate
    packets = [*encoder.encode(silence), *encoder.encode(None)]
    return bytes(packets[0]), encoder.frame_size
