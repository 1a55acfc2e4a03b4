"""Reading lhotse's Shar: cuts.000000.jsonl.gz holds a shard's cuts, and recording.000000.tar the audio of each.

The audio stays in its shard. A row names it by its address there.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from lhotse import SupervisionSegment

from asr.audio.probe import Probe
from asr.corpora.made_files import made_from
from asr.corpora.shard_index import Entry, indexes
from asr.corpora.sources.json_records import Record, Records, json_lines
from asr.corpora.sources.lhotse_cuts import rows_of_cuts
from asr.corpora.sources.lhotse_manifests import explaining_faults, known_fields, original_id, row_of_supervision
from asr.corpora.sources.rows import Excerpt, Row, Source, parse_time
from asr.errors import UserError, some
from asr.integrity import Stamp

KIND = "lhotse Shar"
_CUTS = re.compile(r"cuts(?P<shard>(\.\d+)?)\.jsonl(\.gz)?")
_AUDIO = re.compile(r"recording(?P<shard>(\.\d+)?)\.tar(\.gz)?")
_NAMED_BY_SHAR = re.compile(r"cuts\.\d{6}\.jsonl(\.gz)?")  # `lhotse split-lazy` numbers its files with eight digits
_OVERSHOOT_SECONDS = 0.05  # a supervision may reach this far beyond its cut, and still count as whole


def is_shar_folder(folder: Path) -> bool:
    """Tell whether a folder holds numbered shards, or the two files of one shard without a number."""
    cuts, audio = (set(_files_by_shard(folder, pattern)) for pattern in (_CUTS, _AUDIO))
    return any(cuts | audio) or bool(cuts & audio)


def is_of_shard(path: Path) -> bool:
    """Tell whether a file is a shard of audio, or the cuts that belong to one."""
    cuts = _CUTS.fullmatch(path.name)
    return bool(_AUDIO.fullmatch(path.name) or (cuts and cuts["shard"] in _files_by_shard(path.parent, _AUDIO)))


def _files_by_shard(folder: Path, pattern: re.Pattern[str]) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for match in filter(None, map(pattern.fullmatch, sorted(os.listdir(folder)))):
        files[match["shard"]].append(folder / match[0])
    return files


def read_shar(path: Path, store: Path | None) -> Source:
    """Make a row of each supervision in a folder of shards, or in the one shard that the file `path` belongs to."""
    folder = path if path.is_dir() else path.parent
    cuts = _files_by_shard(folder, _CUTS)
    audio = _files_by_shard(folder, _AUDIO)
    named = None if path.is_dir() else _CUTS.fullmatch(path.name) or _AUDIO.fullmatch(path.name)
    shards = [named["shard"]] if named else sorted(cuts.keys() | audio.keys())
    manifests = [_one_of(cuts[shard], folder / f"cuts{shard}.jsonl.gz") for shard in shards]
    warnings = [] if named else _warnings_about_gaps(folder, shards)
    for manifest in manifests:
        if not manifest.stat().st_size:
            raise UserError(f"{manifest} is empty. Restore it, or remove the files of its shard.")
    if not audio:  # `to_shar` was asked for other fields, so the cuts still name their files
        records = chain.from_iterable(map(json_lines, manifests))
        rows = rows_of_cuts(refusing_lost_starts(manifests[0], records))
        return Source("shards of lhotse cuts", path, manifests, rows, warnings, has_cuts=True)
    # The first is the unpacked one, if a gzipped one lies beside it.
    tars = [folder.resolve() / _one_of(audio[shard][:1], folder / f"recording{shard}.tar").name for shard in shards]
    return Source(KIND, path, manifests + tars, _rows(manifests, tars, store), warnings, has_cuts=True)


def refusing_lost_starts(manifest: Path, records: Records) -> Iterator[Record]:
    """Yield cuts that name their audio files, and then raise `UserError` if Shar has lost their places in those.

    `to_shar` sets the start of every cut to 0, even if it writes no audio.
    """
    is_named_by_shar = bool(_NAMED_BY_SHAR.fullmatch(manifest.name))
    has_starts = False
    first_excerpt = None
    for where, record in records:
        yield where, record
        if has_starts or "recording" not in record:
            continue
        features = record.get("features")
        if is_named_by_shar or (isinstance(features, dict) and features.get("storage_type") == "shar"):
            has_starts = bool(parse_time(where, "start", record.get("start")))
            if first_excerpt is None and _is_excerpt(where, record):
                first_excerpt = where
    if first_excerpt and not has_starts:
        raise UserError(
            f"{first_excerpt}: this cut is a part of its recording, and `to_shar` has set every cut's start to 0 "
            "without writing its audio. Name the original cuts, or write the shards with the field 'recording'. "
            "If `to_shar` did not write these cuts, give their files other names."
        )


def _is_excerpt(where: str, cut: dict[str, Any]) -> bool:
    seconds, whole = (parse_time(where, "duration", each.get("duration")) or 0.0 for each in (cut, cut["recording"]))
    return 0 < seconds < whole - _OVERSHOOT_SECONDS


def _one_of(found: list[Path], expected: Path) -> Path:
    if not found:
        raise UserError(f"{expected} is missing. Restore it, or remove the other files of its shard.")
    if len(found) > 1:
        raise UserError(f"{' and '.join(map(str, found))} are both the cuts of one shard. Remove one.")
    return found[0]


def _warnings_about_gaps(folder: Path, shards: list[str]) -> list[str]:
    numbers = sorted(int(shard[1:]) for shard in shards if shard)
    before_gaps = [one for one, following in pairwise(numbers) if following > one + 1]
    return [f"the shards in {folder} have a gap in their numbers, after {some(before_gaps)}"] if before_gaps else []


def _rows(manifests: list[Path], tars: list[Path], store: Path | None) -> Iterator[Row]:
    shards = list(map(str, tars))
    for manifest, shard, entries in zip(manifests, shards, indexes(shards, store), strict=True):
        # Cuts are matched by id, so that a user may sort the cuts of a shard or take some out.
        waiting = defaultdict(list)
        for entry in entries:
            waiting[entry.cut].append(entry)
        repeated = {name for name, alike in waiting.items() if len(alike) > 1}
        for where, record in json_lines(manifest):
            with explaining_faults(where):
                alike = waiting[str(record["id"]).removeprefix("./")]
                rows = _rows_of_cut(where, record, shard, alike.pop(0) if alike else None, store)
            yield from rows
        for name in (name for name, alike in waiting.items() if alike):
            if name in repeated:
                raise UserError(f"{shard} holds '{name}' more often than {manifest} does. Write the shard again.")
            yield Row(shard, None, None, name)


def _rows_of_cut(where: str, record: dict[str, Any], shard: str, entry: Entry | None, store: Path | None) -> list[Row]:
    seconds = parse_time(where, "duration", record["duration"]) or 0.0
    offset = parse_time(where, "start", record.get("start")) or 0.0  # 0, unless the cut was shortened in its shard
    rows = [_row(where, each, record, offset, seconds) for each in record.get("supervisions") or []]
    if not rows:
        return [Row(where, None, None, str(record["id"]))]
    fault = audio = probe = None
    if entry is None:
        fault = f"{shard} lacks the audio of the cut '{record['id']}'"
    elif entry.fault:
        fault = f"the audio of the cut '{entry.cut}' in {shard} {entry.fault}"
    else:
        audio, probe = _audio_of(shard, entry, offset + seconds, store)
    for row in rows:
        row.audio = audio
        row.probe = probe
        row.fault = fault or row.fault
    return rows


def _audio_of(shard: str, entry: Entry, seconds: float, store: Path | None) -> tuple[str | None, Probe | None]:
    """Return a recording's address and probe. One that libsndfile cannot read whole is copied out, and has no probe."""
    probe = entry.probe(shard)
    if probe and probe.samples >= (seconds - _OVERSHOOT_SECONDS) * probe.sample_rate:
        return probe.path, probe
    if store is None:
        return None, None
    inputs = list(Stamp.of(shard))
    name = str(entry.offset)
    with made_from(Path(shard), store) as made:
        if not made.has(name, inputs):
            made.write(name, inputs, [entry.member(shard).read()])
    return str(made.folder / name), None


def _row(where: str, supervision_record: dict[str, Any], cut: dict[str, Any], offset: float, seconds: float) -> Row:
    """Make the row of a supervision, still without its audio. The cut begins `offset` seconds into that."""
    supervision = SupervisionSegment.from_dict(known_fields(SupervisionSegment, supervision_record))
    row = row_of_supervision(where, supervision, None, offset)
    if (row.start or 0.0) < offset - _OVERSHOOT_SECONDS or (row.end or 0.0) > offset + seconds + _OVERSHOOT_SECONDS:
        row.fault = "only a part of it is in its cut: write whole supervisions, as trim_to_supervisions gives them"
    row.start = max(row.start or 0.0, 0.0)
    channel = cut.get("channel", 0)
    if isinstance(channel, list):
        wanted = supervision.channel if isinstance(supervision.channel, list) else [supervision.channel]
        if len(wanted) == 1 and wanted[0] not in channel:
            row.fault = f"its cut has no channel {wanted[0]}"
        elif len(wanted) == 1:
            row.channel = channel.index(wanted[0])
            channel = wanted[0]
    row.excerpt_of = Excerpt(str((cut.get("recording") or {}).get("id")), str(channel))
    if (original := original_id(str(row.id))) != row.id:
        row.original = original
    return row
