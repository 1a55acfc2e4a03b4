"""Reading NIST's STM files, in which TED-LIUM and many evaluation sets keep their transcripts.

Each line holds a recording, a channel, a speaker, a start, an end, optionally a label such as <o,f0,male>, and words.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from asr.corpora.sources.rows import Row, Source, channel_of, first_channel_number, manifest_lines, numbered, parse_time
from asr.errors import UserError, some

_FIELDS_BEFORE_TEXT = 5
_NO_CHANNEL = "NA"
_LABEL = re.compile(r"<[^\s<>]*>")
_ALTERNATIVES = re.compile(r"\{([^{}/]*)/[^{}]*\}")  # as in { um / uh / @ }, where @ stands for no word
_PRONUNCIATION_NUMBER = re.compile(r"(?<=\S)\(\d+\)(?!\S)")  # the first releases of TED-LIUM write the(2)


def is_stm(path: Path) -> bool:
    """Tell whether a file is named as an STM file."""
    return path.name.lower().endswith((".stm", ".stm.gz")) and not path.name.startswith(".")


def files_in(folder: Path) -> list[Path]:
    """List the STM files in a folder or, as in TED-LIUM, in its subfolder stm."""
    return sorted(filter(is_stm, folder.glob("*"))) or sorted(filter(is_stm, folder.glob("stm/*")))


def read_stm(path: Path, files: list[Path]) -> Source:
    """Make a row of each segment in `files`, which the user has named as `path`."""
    warnings: list[str] = []
    rows = _without_alternatives((row for file in files for row in _rows(file)), warnings)
    return Source("STM transcripts", path, files, rows, warnings, audio_folder=_audio_folder(files[0].parent))


def _without_alternatives(rows: Iterator[Row], warnings: list[str]) -> Iterator[Row]:
    with_alternatives = []
    for row in rows:
        row.text, count = _ALTERNATIVES.subn(_first_alternative, row.text or "")
        if count:
            with_alternatives.append(row.where)
        yield row
    if with_alternatives:
        warnings.append(f"of alternatives such as {{ a / b }}, the first is used: {some(with_alternatives, 3)}")


def _first_alternative(match: re.Match[str]) -> str:
    return " ".join(word for word in match[1].split() if word != "@")


def _audio_folder(stm_folder: Path) -> Path:
    home = stm_folder.parent if stm_folder.name == "stm" else stm_folder
    return home / "sph" if (home / "sph").is_dir() else home


def _rows(path: Path) -> Iterator[Row]:
    lines = [(number, line.split()) for number, line in numbered(manifest_lines(path)) if not line.startswith(";;")]
    for number, fields in lines:
        if len(fields) < _FIELDS_BEFORE_TEXT:
            raise UserError(
                f"{path}:{number}: a line of an STM file needs a recording, a channel, a speaker, a start and an end, "
                "with spaces between them. Correct it, or begin a comment with ;;."
            )
    first_number = first_channel_number(fields[1] for _, fields in lines)
    first_words = [fields[_FIELDS_BEFORE_TEXT] for _, fields in lines if len(fields) > _FIELDS_BEFORE_TEXT]
    all_have_labels = all(map(_LABEL.fullmatch, first_words))
    for number, (recording, channel, speaker, start, end, *words) in lines:
        where = f"{path}:{number}"
        # A label has commas, or every line has one. Anything else in angle brackets is a word, such as <unk>.
        if words and _LABEL.fullmatch(words[0]) and (all_have_labels or "," in words[0]):
            del words[0]
        if words and words[-1].startswith(f"({recording}-"):  # the first releases of TED-LIUM end each line in an id
            del words[-1]
        text = _PRONUNCIATION_NUMBER.sub("", " ".join(words))
        row = Row(where, recording, text, f"{recording}-{number - 1}", speaker)  # the id is the one that lhotse gives
        row.start = parse_time(where, "start", start)
        row.end = parse_time(where, "end", end)
        row.channel = channel_of(channel, first_number)
        if row.channel is None and channel.upper() != _NO_CHANNEL:
            raise UserError(f"{where}: the channel '{channel[:40]}' is not allowed. Write 1 or A for the first.")
        yield row
