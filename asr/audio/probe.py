"""What an audio file really holds, whatever its header says, and a copy of it if libsndfile cannot read it well."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import desphere
import numpy as np
import soundfile

from asr.audio import mp3
from asr.files import atomic

NO_SAMPLES = "empty: it has no samples"
_QUIET_CHANNEL = 0.1  # the first channel gives way to another if it has less than this share of its energy
_WINDOWS, _WINDOW_SECONDS = 20, 3  # that are listened to in a long file with several channels
_BLOCK = 2**17  # samples
_UNKNOWN_SIZE = 0x7FFF0000  # programs that write to a pipe put a size this large in the header
_UNKNOWN_FRAMES = 2**63 - 1  # what libsndfile reports for such a FLAC file
# In libsndfile's log of AIFF, W64, RF64 and AU.
_STATED_SIZE = re.compile(r"^ *(?:SSND|riff|Riff size|Data Size) +: (\d+) \(should be (\d+)", re.MULTILINE)


class Probe(NamedTuple):
    path: str  # the file to read: the user's, or our copy
    channels: int
    rate: int
    samples: int
    voiced_channel: int


class _Fault(Exception):
    pass


def probe_file(path: str, copy: Path) -> Probe | str:
    """Or what is wrong with the file. `copy` is where a decoded copy may go."""
    try:
        with _decoders_hushed():
            return _probe(path, copy)
    except _Fault as fault:
        return str(fault)
    except soundfile.LibsndfileError as error:
        if re.search(r"\.(m4a|aac|mp4|webm|wma|amr)$", path.lower()):
            return "this format cannot be read, so convert it to FLAC or WAV"
        return f"not readable as audio: {str(error.error_string).rstrip('.')}"


def probe_command(command: str, copy: Path) -> Probe | str:
    """Runs the shell command, whose output is audio, and keeps that at `copy`."""
    with atomic(copy) as scratch, scratch.open("wb") as file:
        done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.PIPE)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        found: Probe | str = f"the command ended with status {done.returncode}: {last[:200]}"
    else:
        found = probe_file(str(copy), copy)
    if isinstance(found, str):
        copy.unlink()
    return found


@contextlib.contextmanager
def _decoders_hushed() -> Iterator[None]:
    """mpg123 writes of each flaw to standard error, without the file's name."""
    sys.stderr.flush()
    saved, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(sink)


def _bytes(path: str, start: int, count: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(start if start >= 0 else max(0, os.path.getsize(path) + start))
            return file.read(count)
    except OSError as error:
        raise _Fault(f"cannot be read: {error.strerror}") from None


def _probe(path: str, copy: Path) -> Probe:
    if not (head := _bytes(path, 0, 1024)):
        raise _Fault("empty")
    if head.startswith(b"NIST_1A") and b"embedded-" in head:
        return _probe(_unshortened(path, copy), copy)
    if not path.isascii() and path != path.encode(errors="replace").decode():  # a name that is not UTF-8
        with atomic(copy) as scratch:
            shutil.copyfile(path, scratch)
        path = str(copy)
    if path.lower().endswith(".raw"):
        raise _Fault("has no header to give its rate, so convert it to FLAC or WAV")
    with soundfile.SoundFile(path) as file:
        if fault := header_fault(file) or _container_fault(path, head, file):
            raise _Fault(fault)
        samples = file.frames
        if not samples:
            is_bare = os.path.getsize(path) <= 1024
            raise _Fault(NO_SAMPLES if is_bare else "its header gives no length, so encode it again")
        if not file.seekable():  # GSM and G.721
            return _probe_decoded(_blocks(file), file, copy)
        if file.format == "MP3" and not mp3.states_its_length(path):
            if (samples := sum(map(len, mp3.all_blocks(path)))) > file.frames:
                return _probe_decoded(mp3.all_blocks(path), file, copy)
        elif not _reaches(file, samples):
            raise _Fault(f"cut short or damaged: it ends before the {samples / file.samplerate:.2f} s of its header")
        if not samples:
            raise _Fault(NO_SAMPLES)
        if file.subtype in ("FLOAT", "DOUBLE"):
            file.seek(0)
            if not all(np.isfinite(block).all() for block in file.blocks(_BLOCK, dtype="float32")):
                raise _Fault("holds samples that are not finite")
        return Probe(path, file.channels, file.samplerate, samples, _voiced_channel(file, samples))


def _blocks(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
    while len(block := file.read(_BLOCK, "int16")):
        yield block


def _probe_decoded(blocks: Iterator[np.ndarray], like: soundfile.SoundFile, copy: Path) -> Probe:
    layout = like.samplerate, like.channels
    with atomic(copy) as scratch, soundfile.SoundFile(scratch, "w", *layout, format="FLAC") as decoded:
        for block in blocks:
            decoded.write(block)
    return _probe(str(copy), copy)


def _unshortened(path: str, copy: Path) -> str:
    try:
        decoded = desphere.transcode_bytes(_bytes(path, 0))
    except desphere.DesphereError as error:
        raise _Fault(f"compressed SPHERE that cannot be decoded: {error}") from None
    with atomic(copy) as scratch:
        scratch.write_bytes(decoded)
    return str(copy)


def header_fault(file: soundfile.SoundFile) -> str | None:
    # libsndfile reads a cut WAV file to its new end, and says so only in its log.
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
        return f"cut short: {sizes[2]} of {sizes[1]} bytes"
    if file.frames == _UNKNOWN_FRAMES:
        return "its header gives no length, so encode it again, to a file and not to a pipe"
    return None


def _container_fault(path: str, head: bytes, file: soundfile.SoundFile) -> str | None:
    """libsndfile takes these formats for as long as the file is."""
    if file.format == "NIST":
        stated = re.search(rb"sample_count -i (\d+)", head)
        # Some writers count the samples of all channels.
        if stated and int(stated[1]) > file.frames and int(stated[1]) != file.frames * file.channels:
            return f"cut short: {file.frames} of {int(stated[1])} samples"
    elif file.format == "OGG":
        page = b"OggS\0" + _bytes(path, -70_000).rpartition(b"OggS\0")[2]
        if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
            return "cut short: its last page is not whole"
        if page[14:18] != head[14:18]:
            return "holds several streams, of which only the first would be read, so convert it to FLAC or WAV"
    elif (sizes := _STATED_SIZE.search(file.extra_info)) and int(sizes[2]) < int(sizes[1]):
        return f"cut short: {sizes[2]} of {sizes[1]} bytes"
    return None


def _reaches(file: soundfile.SoundFile, samples: int) -> bool:
    if file.format not in ("FLAC", "MP3"):
        return True
    last = max(0, samples - file.samplerate // 200)
    try:
        if file.format == "FLAC":  # its checksums also find damage in the middle
            return sum(map(len, _blocks(file))) == samples
        file.seek(last)
        return len(file.read(1)) == 1
    except soundfile.LibsndfileError:
        return False


def _voiced_channel(file: soundfile.SoundFile, samples: int) -> int:
    if file.channels == 1:
        return 0
    energy, size = np.zeros(file.channels), _WINDOW_SECONDS * file.samplerate
    for start in range(0, samples, max(size, samples // _WINDOWS)):
        file.seek(start)
        if len(window := file.read(min(size, samples - start), "float32")):
            energy += window.var(0) * len(window)
    return loudest_if_first_is_quiet(energy)


def loudest_if_first_is_quiet(energy: np.ndarray) -> int:
    return int(energy.argmax()) if energy[0] < _QUIET_CHANNEL * energy.max() else 0
