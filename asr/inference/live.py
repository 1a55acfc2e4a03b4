"""Transcribes raw audio from a pipe while it arrives, for `asr transcribe --stream -`."""

import shutil
import sys
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asr.errors import UserError
from asr.inference import formats
from asr.inference.stream import Stream
from asr.inference.transcript import Transcript
from asr.progress import warn

_SAMPLE = np.dtype("<i2")
_MOST_BYTES_AT_ONCE = 2**13
_CONTAINERS = {b"RIFF": "a WAV", b"RF64": "a WAV", b"fLaC": "a FLAC", b"OggS": "an Ogg", b"ID3": "an MP3"}
_SIGNATURE_BYTES = 4
_CLEAR_LINE = "\r\033[K"


def raw_samples(source: BufferedIOBase) -> Iterator[NDArray]:
    """Yield 16-bit little-endian samples as soon as they can be read, until the source ends."""
    data = source.read(_SIGNATURE_BYTES)
    if not data:
        raise UserError("standard input holds no audio. Pipe raw samples into it, or name a file in place of -.")
    for signature, kind in _CONTAINERS.items():
        if data.startswith(signature):
            raise UserError(
                f"standard input holds {kind} file, not raw samples. Name the file in place of -, or pipe it through "
                "`ffmpeg -i - -f s16le -ac 1 -ar RATE -`, with the RATE of --sample-rate."
            )
    while True:
        samples = np.frombuffer(data, _SAMPLE, len(data) // _SAMPLE.itemsize)
        yield samples.astype(np.int16)
        odd_byte = data[samples.nbytes :]
        more = source.read1(_MOST_BYTES_AT_ONCE)
        if not more:
            break
        data = odd_byte + more
    if odd_byte:
        warn("standard input ended in the middle of a sample. Check that its samples have 16 bits.")


class LivePrinter:
    """Prints each utterance of a stream when it ends, and on a terminal the guess at the one that is going on.

    Args:
        format_name: "text", "json" or "ctm".
        partial: Whether each new guess is also printed, as a line of JSON.
    """

    def __init__(self, format_name: str, partial: bool) -> None:
        self._format = format_name
        self._partial = partial
        self._number = 1
        self._guess = ""

    def follow(self, stream: Stream, blocks: Iterator[NDArray]) -> None:
        """Give the blocks to the stream and print its results. An interrupt first prints the words so far."""
        going_on = Transcript((), 0.0)
        try:
            for block in blocks:
                so_far = stream.accept(block)
                ended = stream.take_utterances()
                going_on = Transcript(so_far.words[sum(len(each.words) for each in ended) :], so_far.duration)
                self._print_final(ended)
                self._print_guess(going_on)
        except KeyboardInterrupt:
            # The stream may have been stopped in the middle of a step, so it is not asked again.
            self._print_final([going_on] if going_on.words else [])
            raise
        stream.finish()
        self._print_final(stream.take_utterances())
        self._show("")

    def _print_final(self, utterances: list[Transcript]) -> None:
        for utterance in utterances:
            self._show("")
            print(self._lines(utterance, final=True), end="", flush=True)
            self._number += 1

    def _print_guess(self, guess: Transcript) -> None:
        if self._partial and guess.text != self._guess:
            print(self._lines(guess, final=False), end="", flush=True)
        self._show(guess.text)

    def _lines(self, transcript: Transcript, final: bool) -> str:
        # CTM names the recording that its times belong to, and the other formats name the utterance.
        file = formats.NamedFile(Path("-"), "stdin" if self._format == "ctm" else f"stdin-{self._number:06}")
        if self._format == "json":
            return formats.json_line(file, transcript, final=final)
        return formats.WRITERS[self._format](file, transcript)

    def _show(self, guess: str) -> None:
        if guess != self._guess and sys.stderr.isatty() and not self._partial:
            # Half of the line is enough even for wide characters, and a line that wrapped could not be erased.
            room = shutil.get_terminal_size().columns // (1 if guess.isascii() else 2) - 1
            print(_CLEAR_LINE + guess[-room:], end="", file=sys.stderr, flush=True)
        self._guess = guess
