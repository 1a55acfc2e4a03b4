"""What every reader gives: a row for each utterance, as the user's files state it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from asr.errors import UserError
from asr.files import all_lines

MOST_FILE_BYTES = 2**30
MOST_LINE_CHARACTERS = 1_000_000
# Lossless first. The last ones cannot be read, and count as audio so that the user is told why.
AUDIO_SUFFIXES = (
    "wav", "flac", "sph", "wv1", "aiff", "aif", "au", "caf", "w64", "ogg", "oga", "opus", "mp3",
    "m4a", "aac", "mp4", "webm", "wma", "amr",
)  # fmt: skip


@dataclass(slots=True)
class Row:
    where: str  # the file and the line, for messages
    audio: str | None  # a path as written or, with `is_command`, a shell command; None if there is none
    text: str | None  # None if there is no transcript
    id: str | None = None
    speaker: str | None = None
    start: float | None = None  # None: the whole file
    end: float | None = None  # None: to the file's end
    in_samples: bool = False  # start and end count samples, not seconds
    channel: int | None = None
    is_command: bool = False
    stated_seconds: float | None = None  # a whole file's duration, which is only compared with the real one


@dataclass(frozen=True)
class Source:
    kind: str  # for the user
    path: Path  # the manifest or the folder
    files: list[Path]  # all that was read
    rows: list[Row]
    warnings: list[str] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        """That relative paths start from."""
        return self.path if self.path.is_dir() else self.path.parent


def has_audio_suffix(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in AUDIO_SUFFIXES


def manifest_lines(path: Path) -> list[str]:
    lines = all_lines(path, MOST_FILE_BYTES)
    check_lines(path, lines)
    return lines


def check_lines(path: Path, lines: list[str]) -> None:
    for number, line in enumerate(lines, 1):
        if len(line) > MOST_LINE_CHARACTERS:
            raise UserError(
                f"{path}:{number}: the line is over the limit of {MOST_LINE_CHARACTERS:,} characters. "
                "Put each utterance on a line of its own."
            )


def numbered(lines: list[str]) -> Iterator[tuple[int, str]]:
    """The stripped lines that hold more than separators."""
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip().strip(" \t,;|"))


def parse_time(where: str, name: str, value: object) -> float | None:
    """A number, with a decimal point or comma, or [hours:]minutes:seconds. None if it is left empty."""
    if value is None or not (text := str(value).strip()):
        return None
    try:
        parts = [float(part) for part in re.sub(r"(?<=\d),(?=\d+$)", ".", text).split(":")]
    except ValueError:
        parts = [math.nan]
    if len(parts) > 3 or not math.isfinite(time := sum(part * 60**power for power, part in enumerate(parts[::-1]))):
        raise UserError(f"{where}: the {name} '{text[:40]}' is not a time. Write seconds, such as 1.25.")
    return time


def parse_channel(where: str, value: object) -> int | None:
    """Counted from 0, or A and B as in telephone corpora."""
    if value is None or not (text := str(value).strip().removesuffix(".0")):
        return None
    if not re.fullmatch("[0-9]{1,4}|[ABab]", text):
        raise UserError(
            f"{where}: the channel '{text[:40]}' is not allowed. Write 0 or A for the first, and so on, "
            "or rename a column that is about something else."
        )
    return int(text) if text.isdigit() else "AB".index(text.upper())
