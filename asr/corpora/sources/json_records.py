"""Reading JSON lines, which NeMo and WeNet write, and a JSON or YAML list or mapping, which SpeechBrain writes."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from asr.corpora.sources.columns import Columns, row_of
from asr.corpora.sources.rows import Rereadable, Source, manifest_lines, numbered
from asr.errors import UserError

Record = tuple[str, dict[str, Any]]  # with its file and line, for messages
Records = Iterable[Record]  # which allows any number of passes
_TOP_RECORDS = 100


class _RepeatedKey(Exception):
    """A mapping in a manifest has the same key twice."""


def _mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Make a dict, refusing a repeated key. The parsers would silently keep the last of two entries with one id."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise _RepeatedKey(f"the id or key '{key}' occurs twice. Remove or rename one.")
    return mapping


_JSON = json.JSONDecoder(strict=False, object_pairs_hook=_mapping)


class _YamlLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """A loader that refuses repeated keys, and keeps transcripts, ids and speakers as they are written."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        named = [(key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
        nodes = _mapping(named)
        for role, name in Columns().roles(nodes).items():
            value = nodes[name]
            if role in ("text", "id", "speaker") and isinstance(value, yaml.ScalarNode) and "null" not in value.tag:
                value.tag = "tag:yaml.org,2002:str"  # otherwise 007 would be a number, and `no` would be false
        return super().construct_mapping(node, deep)


def json_lines(path: Path) -> Records:
    """Parse one JSON object on each line, as the file is read."""
    return Rereadable(partial(_each_line, path))


def _each_line(path: Path) -> Iterator[Record]:
    for number, line in numbered(manifest_lines(path)):
        yield _record(f"{path}:{number}", _parse(path, number, line.rstrip(",")), has_text_keys=True)


def json_document(path: Path, lines: list[str]) -> Records:
    """Parse a single JSON document."""
    return _of_document(path, _parse(path, 1, "\n".join(lines)))


def yaml_records(path: Path, lines: list[str]) -> Records:
    """Parse a YAML list of records, or a mapping from ids to records."""
    try:
        document = yaml.load("\n".join(lines), _YamlLoader)
    except _RepeatedKey as error:
        raise UserError(f"{path}: {error}") from None
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UserError(f"{path}: not valid YAML ({reason}). Correct it.") from None
    return [] if document is None else _of_document(path, document)


def read_records(path: Path, records: Records, columns: Columns) -> Source:
    """Make a row of each record, finding its fields by their names."""
    _check_columns(records, columns)
    return Source("a JSON manifest", path, [path], (row_of(where, record, columns) for where, record in records))


def _check_columns(records: Records, columns: Columns) -> None:
    """Refuse records that lack a column. The first few settle that, unless a column is not among them."""
    top = list(islice(records, _TOP_RECORDS))
    if not top:
        return
    with suppress(UserError):
        return columns.check(top[0][0], _names_in(top))
    columns.check(top[0][0], _names_in(records))


def _names_in(records: Records) -> list[str]:
    return list(dict.fromkeys(name for _, record in records for name in record))


def _parse(path: Path, first_line: int, text: str) -> Any:
    try:
        return _JSON.decode(text)
    except _RepeatedKey as error:
        raise UserError(f"{path}:{first_line}: {error}") from None
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}:{line}: not valid JSON ({error.msg}). Correct it.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}:{first_line}: the JSON is nested too deeply, or a number is too long") from None


def _of_document(path: Path, document: Any) -> Records:
    """Return the records of a mapping from ids, of a list, or of a document that is a single record."""
    if isinstance(document, dict) and all(isinstance(value, dict) for value in document.values()):
        return [(f"{path}, entry '{key}'", {"id": key} | _record("", value)[1]) for key, value in document.items()]
    if isinstance(document, list):
        return [_record(f"{path}, entry {number}", each) for number, each in enumerate(document, 1)]
    return [_record(f"{path}:1", document)]


def _record(where: str, value: Any, has_text_keys: bool = False) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{where}: expected an object, such as {{"audio_filepath": "a.wav", "text": "yes"}}')
    return where, value if has_text_keys else {str(key): each for key, each in value.items()}
