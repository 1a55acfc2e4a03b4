"""Finding the true length of an MP3 file. libsndfile stops reading at a length that it may only have guessed."""

import os
from typing import NamedTuple

from av.container import InputContainer

from asr.audio import ffmpeg
from asr.audio.faults import AudioFault
from asr.audio.sndfile import SequentialFile, count_samples

_FRAME_SAMPLES = 1152  # at most
_PADDING_SAMPLES = 4 * _FRAME_SAMPLES  # that an encoder adds, and that the length in its header leaves out
_TAG_BYTES = 512  # that may follow the last frame. With more, libsndfile may warn each time that it opens the file.
_TOLERANCE_SECONDS = 0.005  # by which the samples may fall short of the length in the header
_FRAME_START = b"\xff"


class _Frames(NamedTuple):
    samples: int  # in all frames, with the encoder's padding
    end: int  # the position in the file after the last frame


def length_if_readable_in_place(path: str, container: InputContainer) -> int | None:
    """Return the number of samples of an MP3 file, or None if libsndfile would not read all of them.

    Raises `AudioFault` if the file ends before the length that its header states.
    """
    stream = container.streams.audio[0]
    frames = _measure_frames(container)
    stated_seconds = ffmpeg.stated_seconds(path, container)
    if stated_seconds is None:
        # Only an encoder's header sets a start time. FFmpeg distrusts its length if other files were joined behind.
        return None if stream.start_time else _length_without_header(path, frames)
    stated = round(stated_seconds * stream.sample_rate)
    cut_short = AudioFault(f"cut short or damaged: it ends before the {stated_seconds:.2f} s of its header")
    if frames.samples < stated - _FRAME_SAMPLES:
        raise cut_short
    if frames.samples > stated + _PADDING_SAMPLES or os.path.getsize(path) - frames.end > _TAG_BYTES:
        return None
    with SequentialFile(path) as file:
        if abs(file.frames - stated) > _PADDING_SAMPLES:  # a kind of header that libsndfile does not know
            return None
        if count_samples(file) < file.frames - _TOLERANCE_SECONDS * file.samplerate:
            raise cut_short
        return int(file.frames)


def _measure_frames(container: InputContainer) -> _Frames:
    stream = container.streams.audio[0]
    ticks = 0
    end = 0
    for packet in container.demux(stream):
        if bytes(packet).startswith(_FRAME_START):  # FFmpeg also makes a packet of whatever follows the last frame
            ticks += packet.duration or 0
            end = (packet.pos or 0) + packet.size
    return _Frames(round(ticks * (stream.time_base or 0) * stream.sample_rate), end)


def _length_without_header(path: str, frames: _Frames) -> int | None:
    with SequentialFile(path) as file:
        samples = count_samples(file)
        stopped_at_guess = samples >= file.frames
    # libsndfile drops a last frame that is not whole.
    needed = frames.samples if stopped_at_guess else frames.samples - _PADDING_SAMPLES
    return samples if samples >= needed else None
