"""Readers of the formats that users keep their data in. `read_source` tells which one a path holds."""

import re
from itertools import islice
from pathlib import Path

from asr.corpora.sources import kaldi, lhotse_manifests
from asr.corpora.sources.columns import Columns
from asr.corpora.sources.folders import pair_files, read_folder
from asr.corpora.sources.json_records import Records, json_records, read_records, yaml_records
from asr.corpora.sources.rows import MAX_FILE_BYTES, Source, check_lines, has_audio_suffix, numbered
from asr.corpora.sources.tables import read_table
from asr.errors import UserError, some
from asr.files import all_lines

_MANIFEST = re.compile(r"[^.].*\.(csv|tsv|jsonl?|list|ya?ml)(\.gz)?", re.IGNORECASE)
_START_OF_JSON = re.compile(r'\{\s*("|$)|\[\s*(\{|\]|$)')
_PARTNERS = {"recordings": "supervisions", "supervisions": "recordings"}


def read_source(path: Path, columns: Columns) -> Source:
    """Read the rows of a manifest or a folder, in whichever format it is."""
    if path.name in kaldi.FILES and (path.parent / "wav.scp").exists():
        path = path.parent
    source = _read_folder(path, columns) if path.is_dir() else _read_file(path, columns)
    if not source.rows:
        raise UserError(f"{path} lists no utterances. Check the path.")
    return source


def _read_folder(folder: Path, columns: Columns) -> Source:
    """Read a Kaldi data folder, a folder of audio with transcripts beside it, or the one manifest in a folder."""
    if (folder / "wav.scp").exists():
        return kaldi.read_kaldi(folder)
    pairs = pair_files(folder)
    manifests = sorted(path for path in folder.iterdir() if _MANIFEST.fullmatch(path.name) and path.is_file())
    complete_pairs = [pair for pair in pairs.values() if all(pair)]
    if complete_pairs and (len(complete_pairs) >= len(pairs) / 2 or not manifests):
        return read_folder(folder, pairs)
    for word in "metadata.", "cuts", "supervisions", "":  # in order of preference; the last is in every name
        names = [path.name for path in manifests if word in path.name.lower()]
        if len(names) == 1:
            return _read_file(folder / names[0], columns)
        if names:
            raise UserError(f"{folder} holds several manifests: {some(names, 10)}. Name one.")
    raise UserError(
        f"{folder} holds no wav.scp, no manifest, and no audio with a .txt of the same name beside it. "
        "Name the folder or the file that has the transcripts."
    )


def _read_file(path: Path, columns: Columns) -> Source:
    if has_audio_suffix(path.name):
        raise UserError(f"{path} is an audio file, without a transcript. Name a folder of recordings, or a manifest.")
    lines = all_lines(path, MAX_FILE_BYTES)
    records = _records(path, lines)
    if records is None:
        check_lines(path, lines)
        return read_table(path, lines, columns)
    kind = lhotse_manifests.kind_of(records)
    if kind == "cuts":
        return lhotse_manifests.read_cuts(path, records)
    if kind is None or columns.roles(records[0][1]).get("audio"):
        return read_records(path, records, columns)
    return _read_lhotse_pair(path, kind, records)


def _read_lhotse_pair(path: Path, kind: str, records: Records) -> Source:
    """Read lhotse's recordings with the supervisions that lie beside them, or the other way round."""
    partner = path.with_name(path.name.replace(kind, _PARTNERS[kind]))
    if partner == path or not partner.is_file():
        raise UserError(
            f"{path} holds lhotse {kind}, and its {_PARTNERS[kind]} are not beside it. Name the two files alike, "
            "as in recordings_a.jsonl.gz and supervisions_a.jsonl.gz."
        )
    partner_records = _records(partner, all_lines(partner, MAX_FILE_BYTES))
    if not partner_records:
        raise UserError(f"{partner} holds no lhotse {_PARTNERS[kind]}. Restore it.")
    both = {kind: records, _PARTNERS[kind]: partner_records}
    return lhotse_manifests.read_pair([path, partner], both["recordings"], both["supervisions"])


def _records(path: Path, lines: list[str]) -> Records | None:
    """Parse the lines as YAML or JSON. Returns None if they are neither, and so must be a table."""
    if re.search(r"\.ya?ml(\.gz)?$", path.name.lower()):
        return yaml_records(path, lines)
    first_lines = [line for _, line in islice(numbered(lines), 2)]
    if not first_lines:
        return []
    looks_like_json = _START_OF_JSON.match(first_lines[0]) or first_lines[-1].startswith('{"')
    is_named_json = re.search(r"\.jsonl?(\.gz)?$", path.name.lower())
    return json_records(path, lines) if looks_like_json or is_named_json else None
