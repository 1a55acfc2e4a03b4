"""Checking an audio file once, and finding what it really holds.

Training reads samples with libsndfile, which seeks to an exact sample and opens a file in microseconds. A file that
libsndfile cannot read whole, or cannot seek in, is decoded once into a copy that it can.
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import av
import desphere
import numpy as np
import soundfile
from numpy.typing import NDArray

from asr.audio import ffmpeg, kaldi_archives, mp3, truncation, wav
from asr.audio.faults import AudioFault, NoSamples
from asr.audio.sndfile import (
    TOLERANCE_SECONDS,
    SequentialFile,
    copy_as_flac,
    count_samples,
    explain,
    read_blocks,
    read_windows,
)
from asr.files import atomic, check_room

QUIET_CHANNEL = 0.1  # the loudest channel is used if the usual one has less than this fraction of its energy
_WINDOWS = 20  # at most this many windows of a file are measured to compare its channels
_WINDOW_SECONDS = 3
_HEADER_BYTES = 1024  # a larger file is taken to hold samples, whatever its header says


class Probe(NamedTuple):
    """What an audio file was found to hold. The cache stores these fields in this order."""

    path: str  # the file to read: the user's, or the decoded copy
    channels: int
    sample_rate: int
    samples: int  # in each channel
    main_channel: int  # the channel to use if the user names none
    stated_samples: int | None = None  # the length in a WAV file's header, if that is wrong


def probe_file(path: str, copy: Path) -> Probe:
    """Check an audio file, and return its channels, sample rate and length. Raises `AudioFault` if it is unusable.

    If the file has to be decoded, the result is written at `copy`.
    """
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError as error:
        raise AudioFault(f"cannot be read: {error.strerror}") from None
    if not header:
        raise AudioFault("the file is empty")
    if header.startswith(b"NIST_1A") and b"embedded-" in header:
        _decode_shortened_sphere(path, copy)
        path = str(copy)
    if not _is_utf8(path):  # the decoders cannot open such a name
        with atomic(copy) as scratch:
            shutil.copyfile(path, scratch)
        path = str(copy)
    if path.lower().endswith(".raw"):
        raise AudioFault("has no header to give its sample rate, so convert it to FLAC or WAV")
    try:
        # libsndfile's MP3 decoder reports flaws on standard error, without the file's name, so FFmpeg looks first.
        if path.lower().endswith(".mp3") and _is_mp3(path):
            return _probe_with_ffmpeg(path, copy)
        stated = understated_length(path)
        if stated is not None:
            wav.write_whole(path, copy)
            return _probe_with_libsndfile(str(copy), copy)._replace(stated_samples=stated)
        return _probe_with_libsndfile(path, copy)
    except soundfile.LibsndfileError as error:
        raise AudioFault(f"not readable as audio: {explain(error)}") from None


def understated_length(path: str) -> int | None:
    """Return the samples that libsndfile reads of a WAV file that holds more, and None for any other file."""
    if not wav.understates_length(path):
        return None
    try:
        with soundfile.SoundFile(path) as file:
            # Where the header states no samples at all, libsndfile may have put that right by itself.
            return None if file.frames and wav.states_no_samples(path) else int(file.frames)
    except soundfile.LibsndfileError:
        return 0


def probe_archived(archive: str, offset: int, copy: Path) -> Probe:
    """Take the recording at a byte of a Kaldi archive out to `copy`, and probe it."""
    kaldi_archives.extract(archive, offset, copy)
    try:
        return probe_file(str(copy), copy)
    except AudioFault:
        copy.unlink()
        raise


def probe_command(command: str, copy: Path) -> Probe:
    """Run a shell command that writes audio to standard output, keep that at `copy`, and probe it."""
    with atomic(copy) as scratch, scratch.open("wb") as file:
        done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.PIPE)
        check_room(scratch)  # or a full disk would pass for a fault of this recording
    try:
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise AudioFault(f"the command ended with status {done.returncode}: {last_line[:200]}")
        return probe_file(str(copy), copy)
    except AudioFault:
        copy.unlink()
        raise


def _is_utf8(path: str) -> bool:
    return path == path.encode(errors="replace").decode()


def _is_mp3(path: str) -> bool:
    try:
        with ffmpeg.open_container(path) as container:
            return container.format.name == ffmpeg.MP3
    except av.FFmpegError:
        return False


def _probe_with_libsndfile(path: str, copy: Path) -> Probe:
    """Check a file that libsndfile may be able to read in place, and pass any other on to FFmpeg."""
    try:
        file = soundfile.SoundFile(path)
    except soundfile.LibsndfileError:
        return _probe_with_ffmpeg(path, copy)
    with file:
        if file.format == "MP3":
            return _probe_with_ffmpeg(path, copy)
        overstated = truncation.check_header(path, file)
        if file.format == "OGG":
            truncation.check_ogg_ends_whole(path)
            if truncation.is_chained_ogg(path):
                return _probe_with_ffmpeg(path, copy)
        if not file.frames:
            if os.path.getsize(path) > _HEADER_BYTES:
                raise AudioFault("its header gives no length, so encode it again")
            raise NoSamples()
        if not file.seekable():  # codecs such as GSM and G.721
            copy_as_flac(file, copy)
            return _probe_in_place(str(copy))
        if file.subtype.startswith("MPEG") and _is_shorter_than_stated(path):  # MP3 inside WAV, with a guessed length
            return _probe_with_ffmpeg(path, copy)
        _check_samples(file)
        return _describe(path, file, file.frames)._replace(stated_samples=overstated)


def _probe_with_ffmpeg(path: str, copy: Path) -> Probe:
    """Decode a file into `copy` and describe that. Most MP3 files need no copy, and are only measured."""
    try:
        with ffmpeg.open_container(path) as container:
            if container.format.name == ffmpeg.MP3:
                samples = mp3.make_readable(path, container, copy)
                return _probe_in_place(str(copy)) if samples is None else _probe_in_place(path, samples)
            if container.format.name == "ogg":
                truncation.check_ogg_ends_whole(path)
            is_caf = container.format.name == "caf"
        ffmpeg.decode_to_file(path, copy)
    except av.FFmpegError as error:
        raise AudioFault(f"not readable as audio, or cut short: {error.strerror}") from None
    probe = _probe_in_place(str(copy))
    if is_caf:
        truncation.check_decoded_caf(path, probe.samples)
    return probe


def _probe_in_place(path: str, samples: int | None = None) -> Probe:
    """Describe a file that is known to be whole. `samples` overrides the length that libsndfile gives."""
    with soundfile.SoundFile(path) as file:
        samples = file.frames if samples is None else samples
        if not samples:
            raise NoSamples()
        return _describe(path, file, samples)


def _describe(path: str, file: soundfile.SoundFile, samples: int) -> Probe:
    return Probe(path, file.channels, file.samplerate, samples, _main_channel(path, file, samples))


def _decode_shortened_sphere(path: str, copy: Path) -> None:
    """Decode SPHERE that is compressed with shorten.

    FFmpeg cannot decode the mu-law kind, which telephone corpora such as Switchboard and Fisher use. It does decode
    the PCM kind, but makes up samples if the last block is cut.
    """
    try:
        decoded = desphere.transcode_bytes(Path(path).read_bytes())
    except desphere.DesphereError as error:
        raise AudioFault(f"compressed SPHERE that cannot be decoded: {error}") from None
    with atomic(copy) as scratch:
        scratch.write_bytes(decoded)


def _is_shorter_than_stated(path: str) -> bool:
    with SequentialFile(path) as file:
        return count_samples(file) < file.frames - TOLERANCE_SECONDS * file.samplerate


def _check_samples(file: soundfile.SoundFile) -> None:
    """Decode the kinds of file whose samples can show a fault: FLAC has checksums, and floats may not be finite."""
    if file.format == "FLAC":
        try:
            is_whole = count_samples(file) == file.frames
        except soundfile.LibsndfileError:
            is_whole = False
        if not is_whole:
            seconds = file.frames / file.samplerate
            raise AudioFault(f"cut short or damaged: it ends before the {seconds:.2f} s of its header")
    elif file.subtype in ("FLOAT", "DOUBLE"):
        for block in read_blocks(file, "float32"):
            if not np.isfinite(block).all():
                raise AudioFault("holds samples that are not finite")


def _main_channel(path: str, file: soundfile.SoundFile, samples: int) -> int:
    """Choose the channel that holds the speech, from the energy in windows that are spread over the file."""
    if file.channels == 1:
        return 0
    energy = np.zeros(file.channels)
    window_samples = _WINDOW_SECONDS * file.samplerate
    starts = range(0, samples, max(window_samples, samples // _WINDOWS))
    for window in read_windows(path, starts, window_samples):
        energy += window.var(0) * len(window)
    return loudest_if_first_is_quiet(energy)


def loudest_if_first_is_quiet(energy: NDArray) -> int:
    """Choose a channel from the energy of each: the first, unless another is over 10 dB louder."""
    return int(energy.argmax()) if energy[0] < QUIET_CHANNEL * energy.max() else 0
