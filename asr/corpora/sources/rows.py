"""The rows that the reader of each format returns, and the parsing of lines, times and channels that they share."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asr.errors import UserError
from asr.files import all_lines

MAX_FILE_BYTES = 2**30
MAX_LINE_CHARACTERS = 1_000_000
# In order of preference, lossless first.
AUDIO_SUFFIXES = (
    "wav", "flac", "sph", "wv1", "aiff", "aif", "au", "caf", "w64", "ogg", "oga", "opus", "mp3",
    "m4a", "aac", "mp4", "webm", "wma", "amr",
)  # fmt: skip
_FULL_WIDTH_MARKS = str.maketrans("．，：", ".,:")  # as East Asian keyboards type them


class Embedded(NamedTuple):
    """The cell of a Parquet file that may hold a row's audio."""

    file: Path
    column: str
    position: int  # the row, counted from 0


class Rendered(NamedTuple):
    """Audio that lhotse computes from other audio. The row's start and end count from the start of the result."""

    description: dict[str, Any]  # a recording with transforms, or a mixed cut, as lhotse's manifests hold them
    channels: list[int] | None  # the channels of a recording, or None for a mixed cut


@dataclass(slots=True)
class Row:
    """One utterance as the user's files state it, before any check of its audio."""

    where: str  # the file and the line, for messages
    audio: str | None  # a path as written or, with `is_command`, a shell command; None if there is none
    text: str | None  # None if there is no transcript
    id: str | None = None
    speaker: str | None = None
    start: float | None = None  # None means the whole file
    end: float | None = None  # None means the end of the file
    in_samples: bool = False  # start and end count samples, not seconds
    start_is_blank: bool = False  # the row has a start column with nothing in it, and an end
    channel: int | None = None
    is_command: bool = False
    recording_channel: int | None = None  # the channel of its whole recording, which `channel` overrides
    stated_seconds: float | None = None  # a whole file's duration, which is only compared with the real one
    fault: str | None = None  # why the utterance cannot be used, if that is known before its audio is checked
    made_from: Embedded | Rendered | None = None  # for audio that has to be written to the cache first
    original: str | None = None  # the id of the utterance that this is a perturbed copy of
    by_first_rules: "Row | None" = None  # the row as corpus.audio_rules=1 reads it, if that differs


@dataclass(frozen=True)
class Source:
    """The rows of one manifest or folder."""

    kind: str  # the name of the format, for messages
    path: Path  # the manifest or the folder
    files: list[Path]  # every file that was read to make the rows
    rows: list[Row]
    warnings: list[str] = field(default_factory=list)
    audio_folder: Path | None = None  # where the layout keeps its audio, if that is not beside the manifest
    has_cuts: bool = False  # the rows are from lhotse's cuts, several of which may hold the same supervision

    @property
    def folder(self) -> Path:
        """The folder that relative audio paths start from."""
        return self.audio_folder or (self.path if self.path.is_dir() else self.path.parent)


def has_audio_suffix(name: str) -> bool:
    """Tell whether a name ends like that of an audio file."""
    return "." in name and name.rpartition(".")[2].lower() in AUDIO_SUFFIXES


def manifest_lines(path: Path) -> list[str]:
    """Read all lines of a manifest, refusing a file or a line that is over the limits."""
    lines = all_lines(path, MAX_FILE_BYTES)
    check_lines(path, lines)
    return lines


def check_lines(path: Path, lines: list[str]) -> None:
    """Raise `UserError` if a line is over the limit on its length."""
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UserError(
                f"{path}:{number}: the line is over the limit of {MAX_LINE_CHARACTERS:,} characters. "
                "Put each utterance on a line of its own."
            )


def numbered(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line that holds more than separators."""
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip().strip(" \t,;|"))


def parse_time(where: str, name: str, value: object) -> float | None:
    """Parse a number with a decimal point or comma, or [hours:]minutes:seconds. An empty value gives None."""
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    with_point = re.sub(r"(?<=\d),(?=\d+$)", ".", text.translate(_FULL_WIDTH_MARKS))
    try:
        parts = [float(part) for part in with_point.split(":")]
    except ValueError:
        parts = [math.nan]
    time = math.nan
    if len(parts) <= 3:
        time = sum(part * 60**power for power, part in enumerate(reversed(parts)))
    if not math.isfinite(time):
        raise UserError(f"{where}: the {name} '{text[:40]}' is not a time. Write seconds, such as 1.25.")
    return time


def parse_channel(where: str, value: object) -> int | None:
    """Parse a channel that counts from 0, or is A or B as in telephone corpora. An empty value gives None."""
    text = "" if value is None else str(value).strip().removesuffix(".0")
    if not text:
        return None
    if not re.fullmatch("[0-9]{1,4}|[ABab]", text):
        raise UserError(
            f"{where}: the channel '{text[:40]}' is not allowed. Write 0 or A for the first, and so on, "
            "or rename a column that is about something else."
        )
    return int(text) if text.isdigit() else "AB".index(text.upper())
