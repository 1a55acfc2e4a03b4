"""Reading one part of Multilingual LibriSpeech (MLS): transcripts.txt, and audio/SPEAKER/BOOK/ID.flac beside it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from asr.corpora.sources.rows import Row, Source, manifest_lines, numbered
from asr.errors import UserError
from asr.files import first_lines

TRANSCRIPTS = "transcripts.txt"
_LINE = re.compile(r"(?P<id>(?P<speaker>\d+)_(?P<book>\d+)_\d+)(?:\s+(?P<text>[^\t]*))?")
_TOP_LINES = 30
_TOP_BYTES = 2**16


def is_mls(path: Path) -> bool:
    """Tell whether a file is MLS's list of transcripts, by its name and by the folders of audio beside it."""
    if path.name != TRANSCRIPTS or not (path.parent / "audio").is_dir():
        return False
    with suppress(UserError):  # whichever reader gets the file will tell what is wrong with it
        top = (_LINE.fullmatch(line) for _, line in islice(numbered(first_lines(path, _TOP_BYTES)), _TOP_LINES))
        return any(match and (path.parent / "audio" / match["speaker"]).is_dir() for match in top)
    return False


def read_mls(path: Path) -> Source:
    """Make a row of each line of transcripts.txt."""
    return Source("a part of MLS", path, [path], _rows(path))


def _rows(path: Path) -> Iterator[Row]:
    for number, line in numbered(manifest_lines(path)):
        match = _LINE.fullmatch(line)
        if not match:
            raise UserError(f"{path}:{number}: expected an id such as 12_345_000006, a tab and the text. Correct it.")
        # The suffix is left open, since MLS is published both as FLAC and as Opus.
        audio = f"audio/{match['speaker']}/{match['book']}/{match['id']}"
        yield Row(f"{path}:{number}", audio, match["text"] or "", match["id"], match["speaker"])
