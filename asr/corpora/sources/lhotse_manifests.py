"""Reading lhotse's cuts, or its recordings and supervisions. Each supervision is an utterance.

lhotse turns each record into its objects. The file itself is read like any other manifest, since lhotse's own loader
goes by the suffix, takes no byte-order mark and cannot name the line of a fault.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from lhotse import AudioSource, MonoCut, Recording, SupervisionSegment

from asr.corpora.sources.json_records import Records
from asr.corpora.sources.rows import Row, Source, parse_channel, parse_time
from asr.errors import UserError

# These take long to deserialise, and nothing here reads them.
_UNUSED_FIELDS = frozenset(["custom", "alignment", "features", "video"])
# lhotse requires these, but manifests that other programs write may lack them. The audio itself is measured.
_OPTIONAL_FIELDS: dict[type, dict[str, Any]] = {
    Recording: {"id": "", "sampling_rate": 1, "num_samples": 0, "duration": 0.0},
    SupervisionSegment: {"recording_id": ""},
    MonoCut: {"id": "", "duration": -1, "channel": 0},
}


def kind_of(records: Records) -> str | None:
    """Tell whether records are lhotse's "cuts", "recordings" or "supervisions". None means that they are not."""
    keys = records[0][1].keys() if records else set()
    if keys & {"supervisions", "tracks"}:
        return "cuts"
    if {"sources", "sampling_rate"} <= keys:
        return "recordings"
    return "supervisions" if {"recording_id", "start", "duration"} <= keys else None


def read_cuts(path: Path, records: Records) -> Source:
    """Make a row of each supervision of each cut, and a row without a transcript of a cut that has none."""
    rows = []
    for where, record in records:
        with _explaining_faults(where):
            if "recording" not in record:
                raise UserError(
                    f"{where}: the cut '{record['id']}' is mixed, padded or has only features. Give cuts of recordings."
                )
            # A MultiCut has the same fields, and the channels are taken from its supervisions.
            cut = MonoCut.from_dict(_cut_fields(record))
            supervisions = cut.supervisions or [SupervisionSegment(cut.id, cut.recording.id, 0, cut.duration)]
            rows += [_row(where, supervision, cut.recording, cut.start) for supervision in supervisions]
    return Source("lhotse cuts", path, [path], rows)


def read_pair(paths: list[Path], recording_records: Records, supervision_records: Records) -> Source:
    """Make a row of each supervision, and a row without a transcript of each recording that has none."""
    recordings: dict[str, Recording] = {}
    where_by_id: dict[str, str] = {}
    for where, record in recording_records:
        with _explaining_faults(where):
            name = record["id"]
            if name in recordings:
                raise UserError(f"{where}: the id '{name}' is already at {where_by_id[name]}. Remove or rename one.")
            recordings[name] = Recording.from_dict(_recording_fields(record))
            where_by_id[name] = where
    rows = []
    supervised = set()
    for where, record in supervision_records:
        with _explaining_faults(where):
            supervision = SupervisionSegment.from_dict(_fields(SupervisionSegment, record))
            rows.append(_row(where, supervision, recordings.get(supervision.recording_id), 0))
            supervised.add(supervision.recording_id)
    rows += [Row(where, None, None, str(name)) for name, where in where_by_id.items() if name not in supervised]
    return Source("lhotse recordings and supervisions", paths[0], paths, rows)


def _cut_fields(record: dict[str, Any]) -> dict[str, Any]:
    fields = _fields(MonoCut, record)
    fields["recording"] = _recording_fields(record["recording"])
    fields["supervisions"] = [_fields(SupervisionSegment, each) for each in record.get("supervisions") or []]
    return fields


def _recording_fields(record: dict[str, Any]) -> dict[str, Any]:
    fields = _fields(Recording, record)
    fields["sources"] = [_fields(AudioSource, source) for source in record["sources"]]
    # Training resamples the audio itself. Any other transform is kept, to be refused.
    fields["transforms"] = [each for each in record.get("transforms") or [] if each["name"] != "Resample"]
    return fields


def _fields(lhotse_class: type, record: dict[str, Any]) -> dict[str, Any]:
    """Keep the fields that the class takes, so that a manifest of a later lhotse, or with a user's own keys, opens."""
    names = _field_names(lhotse_class)
    return _OPTIONAL_FIELDS.get(lhotse_class, {}) | {name: value for name, value in record.items() if name in names}


@cache
def _field_names(lhotse_class: type) -> set[str]:
    return {field.name for field in dataclasses.fields(lhotse_class)} - _UNUSED_FIELDS


@contextmanager
def _explaining_faults(where: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, AssertionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{where}: not as lhotse writes it ({fault}). Write the manifest again.") from None


def _row(where: str, supervision: SupervisionSegment, recording: Recording | None, offset: object) -> Row:
    """Make the row of a supervision whose times count from `offset` seconds into the recording."""
    row = Row(where, None, _text_or_none(supervision.text), str(supervision.id), _text_or_none(supervision.speaker))
    if recording is None:
        return row
    if recording.transforms:
        raise UserError(f"{where}: '{row.id}' has transforms. Give the plain recordings; augment.* perturbs them.")
    written_channels = supervision.channel if isinstance(supervision.channel, list) else [supervision.channel]
    channels = [parse_channel(where, each) for each in written_channels]
    source, channel_in_file = _find_channel(where, row, recording, channels[0])
    row.audio = str(source.source).strip()
    row.is_command = source.type == "command"
    row.channel = channel_in_file if len(channels) == 1 else None
    row.start = sum(parse_time(where, "start", each) or 0.0 for each in (offset, supervision.start))
    duration = parse_time(where, "duration", supervision.duration)
    row.end = None if duration is None or duration == -1 else row.start + duration
    return row


def _find_channel(where: str, row: Row, recording: Recording, channel: int | None) -> tuple[AudioSource, int]:
    """Return the source that holds a channel of a recording, and the channel's index in that source."""
    for source in recording.sources:
        source_channels = [parse_channel(where, each) for each in source.channels]
        if channel not in source_channels:
            continue
        if source.type not in ("file", "command"):
            raise UserError(
                f"{where}: the audio of '{row.id}' is a source of type {source.type!r}, and only 'file' and 'command' "
                "can be read. Save the audio to files."
            )
        return source, source_channels.index(channel)
    raise UserError(f"{where}: the recording of '{row.id}' has no channel {channel}. Correct the channel.")


def _text_or_none(value: object) -> str | None:
    return None if value is None else str(value)
