"""Reads and writes Kaldi text files, which have an utterance id and then its tokens on each line."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from asr.errors import UserError
from asr.files import read_lines, write_text

Transcripts = Mapping[str, Sequence[str]]

_BLANKS = re.compile(r"[ \t\f\v]+")  # as in Kaldi, only ASCII white space separates tokens


def read_transcripts(path: Path) -> dict[str, list[str]]:
    """Read the tokens of each utterance id, in the order of the file."""
    transcripts: dict[str, list[str]] = {}
    first_line: dict[str, int] = {}
    for number, line in read_lines(path):
        name, *words = _BLANKS.split(line)
        if len(name.split()) > 1:
            raise UserError(f"{path}:{number}: the id {name!r} holds an unusual space. Put a plain one after the id.")
        if name in transcripts:
            raise UserError(
                f"{path}:{number}: the id '{name}' is already on line {first_line[name]}. "
                "Each line must start with an utterance id of its own."
            )
        transcripts[name] = words
        first_line[name] = number
    return transcripts


def write_transcripts(path: Path, transcripts: Transcripts) -> None:
    """Write one line for each utterance, sorted by id."""
    write_text(path, "".join(" ".join([name, *transcripts[name]]) + "\n" for name in sorted(transcripts)))
