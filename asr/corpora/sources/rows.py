"""The rows that the reader of each format returns, and the parsing of lines, times and channels that they share."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from asr.audio.probe import Probe
from asr.errors import UserError
from asr.files import each_line

MAX_FILE_BYTES = 2**30  # for the formats that are read whole
MAX_LINE_CHARACTERS = 1_000_000
# In order of preference, lossless first.
AUDIO_SUFFIXES = (
    "wav", "flac", "sph", "wv1", "aiff", "aif", "au", "caf", "w64", "ogg", "oga", "opus", "mp3",
    "m4a", "aac", "mp4", "webm", "wma", "amr",
)  # fmt: skip
_PLAIN_TIME = re.compile(r"[0-9]{1,12}(\.[0-9]*)?")  # nearly all are, and a corpus may have millions
_CHANNEL_NUMBER = re.compile("[0-9]{1,4}")
_FULL_WIDTH_MARKS = str.maketrans("．，：", ".,:")  # as East Asian keyboards type them
_Item = TypeVar("_Item")


class Embedded(NamedTuple):
    """The cell of a Parquet file that may hold a row's audio."""

    file: Path
    column: str
    position: int  # the row, counted from 0


class Rendered(NamedTuple):
    """Audio that lhotse computes from other audio. The row's start and end count from the start of the result."""

    description: dict[str, Any]  # a recording with transforms, or a mixed cut, as lhotse's manifests hold them
    channels: list[int] | None  # the channels of a recording, or None for a mixed cut


class Excerpt(NamedTuple):
    """The recording that a cut in a shard was taken from. Shards of overlapping cuts hold the same speech twice."""

    recording: str
    channel: str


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
    probe: Probe | None = None  # what its audio holds, if the reader has found that out
    excerpt_of: Excerpt | None = None
    stays_on_channel: bool = False  # it is not moved to a louder channel, even though it names none
    by_first_rules: "Row | None" = None  # the row as corpus.audio_rules=1 reads it, if that differs


@dataclass(frozen=True)
class Source:
    """The rows of one manifest or folder. A reader may yield them as it goes, and add to `warnings` meanwhile."""

    kind: str  # the name of the format, for messages
    path: Path  # the manifest or the folder
    files: list[Path]  # every file that was read to make the rows
    rows: Iterable[Row]
    warnings: list[str] = field(default_factory=list)
    audio_folder: Path | None = None  # where the layout keeps its audio, if that is not beside the manifest
    has_cuts: bool = False  # the rows are from lhotse's cuts, several of which may hold the same supervision
    drawn_on: list[str] = field(default_factory=list)  # the files that the rows' audio was computed from

    @property
    def folder(self) -> Path:
        """The folder that relative audio paths start from."""
        return self.audio_folder or (self.path if self.path.is_dir() else self.path.parent)


def has_audio_suffix(name: str) -> bool:
    """Tell whether a name ends like that of an audio file."""
    return "." in name and name.rpartition(".")[2].lower() in AUDIO_SUFFIXES


class Rereadable(Generic[_Item]):
    """Items that are read anew for each pass over them, so that they are never all in memory."""

    def __init__(self, read: Callable[[], Iterator[_Item]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[_Item]:
        return self._read()


def manifest_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a manifest, refusing one that is over the limit on its length."""
    return each_line(path, MAX_LINE_CHARACTERS)


def numbered(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line that holds more than separators."""
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip().strip(" \t,;|"))


def parse_time(where: str, name: str, value: object) -> float | None:
    """Parse a number with a decimal point or comma, or [hours:]minutes:seconds. An empty value gives None."""
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    if _PLAIN_TIME.fullmatch(text):
        return float(text)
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
    channel = channel_of(text)
    if channel is None:
        raise UserError(
            f"{where}: the channel '{text[:40]}' is not allowed. Write 0 or A for the first, and so on, "
            "or rename a column that is about something else."
        )
    return channel


def channel_of(written: str, first_number: int = 0, letters: str = "AB") -> int | None:
    """Turn a number that counts from `first_number`, or one of `letters`, into a channel from 0. Others give None."""
    if _CHANNEL_NUMBER.fullmatch(written):
        return int(written) - first_number
    return letters.index(written.upper()) if written.upper() in list(letters) else None


def first_channel_number(written: Iterable[str]) -> int:
    """Return the number of the first channel in a file of NIST's. They count from 1, unless the file has a 0."""
    return 0 if any(each and not each.strip("0") for each in written) else 1
