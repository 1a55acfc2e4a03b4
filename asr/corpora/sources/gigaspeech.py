"""Reading GigaSpeech.json, and WenetSpeech.json, which has the same form: a list of recordings with their segments.

The files have several gigabytes, so they are parsed one recording at a time, and each subset only once.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ijson

from asr.corpora.made_files import made_from
from asr.corpora.probe_store import short_hash
from asr.corpora.sources.rows import Row, Source, parse_time
from asr.corpora.sources.stored_rows import StoredRows
from asr.errors import UserError, some, suggestion
from asr.files import first_lines, text_blocks
from asr.integrity import Stamp
from asr.progress import bar

KIND = "a JSON file of recordings and their segments"
_ROWS_VERSION = 1  # goes into the names of the files of rows
_HEAD_BYTES = 2**18
_START = re.compile(r'\s*\{[^{]*"audios"\s*:\s*\[\s*\{.*"segments"\s*:', re.DOTALL)
_FOR_SCORING = ("DEV", "TEST")  # the beginnings of the names of subsets that are not for training


class _AsUtf8:
    """Hands a user's text to ijson, which takes nothing but a file of UTF-8 bytes."""

    def __init__(self, path: Path) -> None:
        self._blocks = filter(None, text_blocks(path))
        self._block = io.BytesIO()

    def read(self, size: int) -> bytes:
        content = self._block.read(size)
        if size and not content:
            self._block = io.BytesIO(next(self._blocks, "").encode())
            content = self._block.read(size)
        return content


def is_gigaspeech(path: Path) -> bool:
    """Tell from the beginning of a file whether it has the form of GigaSpeech.json."""
    with suppress(UserError):  # whichever reader gets the file will tell what is wrong with it
        return _START.match("\n".join(first_lines(path, _HEAD_BYTES))) is not None
    return False


def read_gigaspeech(path: Path, subset: str | None, store: Path | None) -> Source:
    """Make a row of each segment of a subset, such as XS or DEV. Without one, all segments are taken.

    The rows are kept in `store`, if it is given, so that the whole file need not be parsed again.
    """
    subset = subset and _plain_name(subset)
    if store is None:
        return Source(KIND, path, [path], _rows(path, subset))
    name = f"{short_hash([_ROWS_VERSION, str(path), subset])}.jsonl"
    inputs = list(Stamp.of(path))
    with made_from(path, store) as made:
        if not made.has(name, inputs):
            lines = (json.dumps(_stored_fields(row)) + "\n" for row in _rows(path, subset))
            made.write(name, inputs, map(str.encode, lines))
        with (made.folder / name).open("rb") as file:
            return Source(KIND, path, [path], StoredRows(Row(**json.loads(line)) for line in file))


def _stored_fields(row: Row) -> dict[str, Any]:
    return {name: getattr(row, name) for name in ("where", "audio", "text", "id", "speaker", "start", "end")}


def _plain_name(subset: str) -> str:
    return subset.strip("{}").upper()


def _rows(path: Path, subset: str | None) -> Iterator[Row]:
    known: set[str] = set()
    recordings = bar(f"reading {path.name}", None, "recording", iterable=_recordings(path), delay=2)
    for number, recording in enumerate(recordings, 1):
        try:
            for position, segment in enumerate(recording["segments"], 1):
                subsets = set(map(_plain_name, segment.get("subsets") or []))
                known |= subsets
                if subset is None:
                    _refuse_training_with_scoring(path, known)
                if subset is None or subset in subsets:
                    yield _row(f"{path}, recording {number}, segment {position}", recording["path"], segment)
        except (KeyError, TypeError, AttributeError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{path}, recording {number}: not as in GigaSpeech.json ({fault}). Correct it.") from None
    if subset is not None and subset not in known:
        listed = some(sorted(known), 20) or "none"
        raise UserError(f"{path} has no subset '{subset}'.{suggestion(subset, known)} It has {listed}.")


def _refuse_training_with_scoring(path: Path, subsets: set[str]) -> None:
    if len(subsets) > 1 and any(name.startswith(_FOR_SCORING) for name in subsets):
        raise UserError(
            f"{path} holds several subsets, among them {some(sorted(subsets), 10)}. Name one after a colon, as in "
            f"{path.name}:{min(subsets)}."
        )


def _recordings(path: Path) -> Iterator[Any]:
    try:
        yield from ijson.items(_AsUtf8(path), "audios.item", use_float=True)
    except UserError:
        raise
    except (ijson.JSONError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{path}: not valid JSON, or cut short ({reason}). Correct or restore it.") from None


def _row(where: str, audio: str, segment: dict[str, Any]) -> Row:
    text = segment["text_tn"] if "text_tn" in segment else segment["text"]
    speaker = segment.get("speaker")
    row = Row(where, audio.strip(), text and text.strip(), str(segment["sid"]), str(speaker) if speaker else None)
    row.start = parse_time(where, "start", segment["begin_time"])
    row.end = parse_time(where, "end", segment["end_time"])
    if row.start is None or row.end is None:
        raise UserError(f"{where}: the segment needs both a begin_time and an end_time. Correct it.")
    return row
