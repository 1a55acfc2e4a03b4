"""Reading Parquet files, in which Hugging Face publishes data sets. Each row holds its audio, or the path of it.

Only the small columns are read here. asr/corpora/extracting.py writes out the audio.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from asr.corpora.sources.columns import Columns, plain_name, row_of
from asr.corpora.sources.paths import choose_part
from asr.corpora.sources.rows import Embedded, Row, Source
from asr.data.manifests import files_under
from asr.errors import UserError, some

if TYPE_CHECKING:  # pyarrow is slow to import, and most corpora do not need it
    from pyarrow import DataType, Schema
    from pyarrow.parquet import ParquetFile

KIND_OF_FOLDER = "a folder of Parquet files"
_SUFFIX = ".parquet"
_MAGIC = b"PAR1"
_START_OF_GIT_LFS_POINTER = b"version https://git-lfs"
# As in train-00003-of-00042.parquet, which may end in a hash too, and in train/0003.parquet.
_SHARD_NUMBER = re.compile(r"(^|[-_/])(\d+-of-(?P<count>\d+)(-[0-9a-f]{16})?|\d{4,})$")


def is_parquet(path: Path) -> bool:
    """Tell whether a file is named as a Parquet file, or begins like one."""
    return path.suffix.lower() == _SUFFIX or _begins_with(path, _MAGIC + b"\x15")  # the byte opens a page's header


def _begins_with(path: Path, start: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(start)) == start
    return False


@contextmanager
def open_parquet(path: Path) -> Iterator["ParquetFile"]:
    """Open a Parquet file, and turn pyarrow's errors inside the block into `UserError`."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    if _begins_with(path, _START_OF_GIT_LFS_POINTER):
        raise UserError(f"{path} is only Git LFS's pointer to a Parquet file. Fetch the file with `git lfs pull`.")
    try:
        with path.open("rb") as stored:
            yield ParquetFile(stored, buffer_size=2**20, page_checksum_verification=True)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(
            f"{path} cannot be read as Parquet ({reason}). Download it again, or export the data as audio files "
            "with a CSV table."
        ) from None


def shards_under(folder: Path) -> dict[str, list[Path]]:
    """Group the Parquet files under a folder into parts, each named by its files' path without the shard's number."""
    parts = defaultdict(list)
    for file in files_under(folder):
        inner_path = os.path.relpath(file, folder)
        if inner_path.lower().endswith(_SUFFIX) and f"{os.sep}." not in f"{os.sep}{inner_path}":
            part = _SHARD_NUMBER.sub("", inner_path[: -len(_SUFFIX)])
            parts[part or folder.name].append(Path(file))
    return parts


def read_folder(folder: Path, shards_by_part: dict[str, list[Path]], part: str | None, columns: Columns) -> Source:
    """Read all shards of one part. The part need not be named if there is no other."""
    if part is None and len(shards_by_part) > 1:
        names = sorted(shards_by_part)
        raise UserError(
            f"{folder} holds the Parquet files of several parts: {some(names, 20)}. Name one after a colon, as in "
            f"{folder.name}:{names[0]}."
        )
    chosen = choose_part(part, shards_by_part, folder) if part else next(iter(shards_by_part))
    shards = shards_by_part[chosen]
    source = _read_shards(KIND_OF_FOLDER, folder, shards, columns)
    number = _SHARD_NUMBER.search(shards[0].stem)
    if number and number["count"] and len(shards) != int(number["count"]):
        source.warnings.append(f"{folder} holds {len(shards)} of the {int(number['count'])} files of {chosen}")
    return source


def read_file(path: Path, columns: Columns) -> Source:
    """Read a single Parquet file."""
    return _read_shards("a Parquet file", path, [path], columns)


def _read_shards(kind: str, path: Path, shards: list[Path], columns: Columns) -> Source:
    rows = [row for shard in shards for row in _rows(shard, columns)]
    source = Source(kind, path, shards, rows)
    ids = [row.id for row in rows if row.id]
    if not columns.id and len(set(ids)) < len(ids):  # FLEURS's id is that of the sentence, which several people read
        source.warnings.append(f"the ids in {path} are not unique, so the utterances are named after their audio")
        for row in rows:
            row.id = None
    _name_embedded_audio(rows)
    return source


def _name_embedded_audio(rows: list[Row]) -> None:
    """Give rows that have no id the name that their audio had as a file or, if that is not unique, their place."""
    nameless = [(row, row.made_from) for row in rows if not row.id and isinstance(row.made_from, Embedded)]
    stems = [PurePosixPath((row.audio or "").replace("\\", "/")).stem for row, _ in nameless]
    are_unique = all(stems) and len(set(stems)) == len(stems)
    for (row, cell), stem in zip(nameless, stems, strict=True):
        row.id = stem if are_unique else f"{cell.file.stem}-{cell.position:06}"


def _rows(path: Path, columns: Columns) -> Iterator[Row]:
    with open_parquet(path) as file:
        schema = file.schema_arrow
        embedded = _embedded_column(path, schema, columns)
        names = [field.name for field in schema if _is_usable(field.name, field.type, columns)]
        if embedded:
            columns = replace(columns, audio=embedded)
            names.append(embedded)
        columns.check(str(path), names)
        roles = columns.roles(names)
        values = {name: _column(file, name) for name in roles.values() if name != embedded}
        if embedded:
            values[embedded] = _paths_of_embedded(file, embedded)
    if "channel" in roles and not all(map(_may_be_channel, values[roles["channel"]])):
        del values[roles["channel"]]  # data sets of videos name the publisher so
    for position, cells in enumerate(zip(*values.values(), strict=True)):
        row = row_of(f"{path}, row {position + 1}", dict(zip(values, cells, strict=True)), columns)
        if embedded:
            row.made_from = Embedded(path, embedded, position)
        yield row


def _column(file: "ParquetFile", name: str) -> list[Any]:
    return list(file.read([name], use_threads=False).column(0).to_pylist())


def _paths_of_embedded(file: "ParquetFile", column: str) -> list[str | None]:
    if "path" not in _field_names(file.schema_arrow.field(column).type):
        return [None] * file.metadata.num_rows
    return [cell and cell["path"] for cell in _column(file, f"{column}.path")]


def _embedded_column(path: Path, schema: "Schema", columns: Columns) -> str | None:
    """Return the column that holds the audio itself. It wins over any column of paths, unless the user names that."""
    candidates = [field.name for field in schema if _may_hold_audio(field.type)]
    by_name = columns.roles(candidates).get("audio")
    if by_name or columns.audio or not candidates:
        return by_name
    if len(candidates) > 1:
        raise UserError(f"{path}: the columns {some(candidates)} may each hold the audio. Set corpus.audio_column.")
    return candidates[0]


def _may_hold_audio(kind: "DataType") -> bool:
    fields = _field_names(kind)
    return "binary" in str(kind).partition("<")[0] or "bytes" in fields or {"array", "sampling_rate"} <= fields


def _field_names(kind: "DataType") -> set[str]:
    return {kind.field(index).name for index in range(kind.num_fields)}


def _is_usable(name: str, kind: "DataType", columns: Columns) -> bool:
    """Tell whether a column holds plain values. The number of a class, which is often named label, is no transcript."""
    is_class_number = plain_name(name) == "label" and "string" not in str(kind) and not columns.text
    return not (kind.num_fields or _may_hold_audio(kind) or is_class_number)


def _may_be_channel(value: object) -> bool:
    return not isinstance(value, str) or re.fullmatch("[0-9]{0,4}|[ABab]", value) is not None
