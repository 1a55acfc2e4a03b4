"""Readers of the formats that users keep their data in. `read_source` tells which one a path holds."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from asr.corpora.sources import gigaspeech, kaldi, lhotse_cuts, lhotse_manifests, mls, parquet, shar, stm
from asr.corpora.sources.columns import Columns
from asr.corpora.sources.folders import pair_files, read_folder
from asr.corpora.sources.json_records import Records, json_document, json_lines, read_records, yaml_records
from asr.corpora.sources.paths import split_part
from asr.corpora.sources.rows import MAX_FILE_BYTES, MAX_LINE_CHARACTERS, Source, has_audio_suffix, numbered
from asr.corpora.sources.stored_rows import StoredRows
from asr.corpora.sources.tables import read_table
from asr.errors import UserError, some
from asr.files import all_lines, first_lines

_MANIFEST = re.compile(r"[^.].*\.(csv|tsv|jsonl?|list|ya?ml)(\.gz)?", re.IGNORECASE)
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json")  # Hugging Face keeps these beside the data
_START_OF_JSON = re.compile(r'\{\s*("|$)|\[\s*(\{|\]|$)')
_TOP_BYTES = 5 * MAX_LINE_CHARACTERS  # which hold the longest line and the start of the next
_PARTNERS = {"recordings": "supervisions", "supervisions": "recordings"}


def read_source(named: Path, columns: Columns, store: Path | None = None) -> Source:
    """Read the rows of a manifest or a folder, in whichever format it is.

    `named` may end in a colon and a part. `store` is a folder in the cache, for rows that are slow to read.
    """
    path, part = split_part(named)
    if path.name in kaldi.FILES and (path.parent / "wav.scp").exists():
        path = path.parent
    read = _read_folder if path.is_dir() else _read_file
    source = read(path, part, columns, store)
    if part and source.kind not in (gigaspeech.KIND, parquet.KIND_OF_FOLDER):
        raise UserError(f"{path} is {source.kind}, which has no parts. Remove ':{part}'.")
    rows = StoredRows.of(source.rows)
    if not rows:
        raise UserError(f"{path} lists no utterances. Check the path.")
    return replace(source, rows=rows)


def _read_folder(folder: Path, part: str | None, columns: Columns, store: Path | None) -> Source:
    """Read a Kaldi data folder, a folder of audio with transcripts beside it, or the one manifest in a folder."""
    if (folder / "wav.scp").exists():
        return kaldi.read_kaldi(folder)
    if shar.is_shar_folder(folder):
        return shar.read_shar(folder, store)
    if (folder / mls.TRANSCRIPTS).is_file() and mls.is_mls(folder / mls.TRANSCRIPTS) and not _manifests_in(folder):
        return mls.read_mls(folder / mls.TRANSCRIPTS)
    pairs = pair_files(folder)
    manifests = _manifests_in(folder)
    complete_pairs = [pair for pair in pairs.values() if all(pair)]
    if complete_pairs and (len(complete_pairs) >= len(pairs) / 2 or not manifests):
        return read_folder(folder, pairs)
    for word in "metadata.", "cuts", "supervisions", "":  # in order of preference; the last is in every name
        names = [path.name for path in manifests if word in path.name.lower()]
        if len(names) == 1:
            return _read_file(folder / names[0], part, columns, store)
        if names:
            raise UserError(f"{folder} holds several manifests: {some(names, 10)}. Name one.")
    if stm_files := stm.files_in(folder):
        return stm.read_stm(folder, stm_files)
    if shards_by_part := parquet.shards_under(folder):
        return parquet.read_folder(folder, shards_by_part, part, columns)
    raise UserError(
        f"{folder} holds no wav.scp, no manifest, and no audio with a .txt of the same name beside it. "
        "Name the folder or the file that has the transcripts."
    )


def _manifests_in(folder: Path) -> list[Path]:
    named_so = (path for path in folder.iterdir() if _MANIFEST.fullmatch(path.name))
    return sorted(path for path in named_so if path.is_file() and path.name not in _DESCRIPTIONS)


def _read_file(path: Path, part: str | None, columns: Columns, store: Path | None) -> Source:
    if has_audio_suffix(path.name):
        raise UserError(f"{path} is an audio file, without a transcript. Name a folder of recordings, or a manifest.")
    if path.suffix.lower() == ".arrow":
        raise UserError(f"{path} is an Arrow file, which is not read. Export the data set with `to_parquet`.")
    if shar.is_of_shard(path):
        return shar.read_shar(path, store)
    if path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        raise UserError(f"{path} is a tar archive. Unpack it or, if it belongs to lhotse's Shar, name its folder.")
    if parquet.is_parquet(path):
        return parquet.read_file(path, columns)
    if stm.is_stm(path):
        return stm.read_stm(path, [path])
    if mls.is_mls(path):
        return mls.read_mls(path)
    if gigaspeech.is_gigaspeech(path):
        return gigaspeech.read_gigaspeech(path, part, store)
    records = _records(path)
    if records is None:
        return read_table(path, _all_lines(path, MAX_LINE_CHARACTERS), columns)
    _, first = next(iter(records), ("", {}))
    kind = lhotse_manifests.kind_of(first)
    if kind == "cuts":
        return lhotse_cuts.read_cuts(path, shar.refusing_lost_starts(path, records))
    if kind is None or columns.roles(first).get("audio"):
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
    partner_records = _records(partner)
    if not partner_records:
        raise UserError(f"{partner} holds no lhotse {_PARTNERS[kind]}. Restore it.")
    both = {kind: records, _PARTNERS[kind]: partner_records}
    return lhotse_manifests.read_pair([path, partner], both["recordings"], both["supervisions"])


def _records(path: Path) -> Records | None:
    """Parse a file as YAML or JSON. Returns None if it is neither, and so must be a table."""
    if re.search(r"\.ya?ml(\.gz)?$", path.name.lower()):
        return yaml_records(path, _all_lines(path, MAX_LINE_CHARACTERS))
    top = _first_two(first_lines(path, _TOP_BYTES))
    if len(top) < 2:  # the first may be a very long one
        top = _first_two(_all_lines(path, None))
    if not top:
        return []
    if len(top) > 1 and all(line.startswith("{") for line in top):
        return json_lines(path)
    looks_like_json = _START_OF_JSON.match(top[0]) or top[-1].startswith('{"')
    is_named_json = re.search(r"\.jsonl?(\.gz)?$", path.name.lower())
    return json_document(path, _all_lines(path, None)) if looks_like_json or is_named_json else None


def _first_two(lines: list[str]) -> list[str]:
    return [line for _, line in islice(numbered(lines), 2)]


def _all_lines(path: Path, max_characters: int | None) -> list[str]:
    cure = "Split it and join the parts with +, or save it as JSON lines, which may have any size."
    return all_lines(path, MAX_FILE_BYTES, cure, max_characters)
