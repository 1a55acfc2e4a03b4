"""Reading all of an MP3 file, where libsndfile would stop at the length that it has guessed or been told."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np
import soundfile

_BLOCK = 2**17  # samples
_RATES = 44100, 48000, 32000
_TAG_BYTES = 512  # that may follow the last frame


class Sequential(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Else soundfile seeks after each read, and MP3's decoder then starts afresh with a click."""
        return False


def _first_frame(path: str) -> tuple[int, bytes]:
    """Where the first frame of layer III is, and its first bytes."""
    with open(path, "rb") as file:
        head = file.read(10)
        start = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:])) if head[:3] == b"ID3" else 0
        file.seek(start)
        first = re.search(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{54}", file.read(8192), re.DOTALL)
    return (start + first.start(), first[0]) if first else (0, b"")


def states_its_length(path: str) -> bool:
    """Whether a Xing header covers the whole file. In files joined with cat, it covers only the first."""
    start, frame = _first_frame(path)
    if not (xing := re.search(rb"(?:Xing|Info)...(.)....(....)", frame, re.DOTALL)):
        return False
    has_size = xing[1][0] & 3 == 3
    return not has_size or os.path.getsize(path) - start <= int.from_bytes(xing[2]) + _TAG_BYTES


def _silent_frame(like: bytes) -> tuple[bytes, int]:
    """An MP3 frame of the lowest bit rate, and its samples."""
    _, version, rates, mode = like[:4]
    slower = {3: 1, 2: 2, 0: 4}.get(version >> 3 & 3, 1)
    samples, bit_rate = (1152, 32000) if slower == 1 else (576, 8000)
    size = samples // 8 * bit_rate * slower // _RATES[(rates >> 2 & 3) % 3]
    return bytes([0xFF, version | 1, 0x10 | rates & 0x0C, mode]).ljust(size, b"\0"), samples


def all_blocks(path: str) -> Iterator[np.ndarray]:
    """libsndfile guesses the length from the first frame's size. Behind the smallest possible frame, its guess is
    never too short, and a Xing header goes unnoticed."""
    start, first = _first_frame(path)
    frame, added = _silent_frame(first) if first else (b"", 0)
    with tempfile.TemporaryFile() as padded, open(path, "rb") as original:
        padded.write(frame)
        original.seek(start)
        shutil.copyfileobj(original, padded)
        padded.seek(0)
        with Sequential(padded) as file:
            file.read(added)
            while len(block := file.read(_BLOCK, "int16")):
                yield block
