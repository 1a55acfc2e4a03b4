"""Reading lhotse's recordings and supervisions. Each supervision is an utterance.

lhotse turns each record into its objects. The file itself is read like any other manifest, since lhotse's own loader
goes by the suffix, takes no byte-order mark and cannot name the line of a fault.
"""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lhotse import AudioSource, MonoCut, Recording, SupervisionSegment

from asr.corpora.sources.json_records import Records
from asr.corpora.sources.rows import Rendered, Row, Source, parse_channel, parse_time
from asr.errors import UserError

# These take long to deserialise, and nothing here reads them.
_UNUSED_FIELDS = frozenset(["custom", "alignment", "features", "video"])
# lhotse requires these, but manifests that other programs write may lack them. The audio itself is measured.
_OPTIONAL_FIELDS: dict[type, dict[str, Any]] = {
    Recording: {"id": "", "sampling_rate": 1, "num_samples": 0, "duration": 0.0},
    SupervisionSegment: {"recording_id": ""},
    MonoCut: {"id": "", "duration": -1, "channel": 0},
}
_ROUNDING_SECONDS = 0.001
# lhotse adds these to an id when it changes the speed, tempo, volume, loudness, room or codec.
_SUFFIXES_OF_COPIES = re.compile(r"(_((sp|tp|vp|ln|cl)-?[\d.]+|rvb|wpe|nb_[a-z0-9]+))+$")


class ParsedRecording(NamedTuple):
    """A recording without its transforms and, if it has some that must be applied, its whole record."""

    plain: Recording
    with_transforms: dict[str, Any] | None


def kind_of(record: dict[str, Any]) -> str | None:
    """Tell whether a record is of lhotse's "cuts", "recordings" or "supervisions". None means that it is not."""
    keys = record.keys()
    if keys & {"supervisions", "tracks", "feat_value"}:
        return "cuts"
    if {"sources", "sampling_rate"} <= keys:
        return "recordings"
    return "supervisions" if {"recording_id", "start", "duration"} <= keys else None


def read_pair(paths: list[Path], recording_records: Records, supervision_records: Records) -> Source:
    """Make a row of each supervision, and a row without a transcript of each recording that has none."""
    return Source("lhotse recordings and supervisions", paths[0], paths, _rows(recording_records, supervision_records))


def _rows(recording_records: Records, supervision_records: Records) -> Iterator[Row]:
    recordings: dict[str, ParsedRecording] = {}
    where_by_id: dict[str, str] = {}
    for where, record in recording_records:
        with explaining_faults(where):
            name = record["id"]
            if name in recordings:
                raise UserError(f"{where}: the id '{name}' is already at {where_by_id[name]}. Remove or rename one.")
            recordings[name] = recording_of(record)
            where_by_id[name] = where
    supervised = set()
    for where, record in supervision_records:
        with explaining_faults(where):
            supervision = SupervisionSegment.from_dict(known_fields(SupervisionSegment, record))
            row = row_of_supervision(where, supervision, recordings.get(supervision.recording_id), 0)
            supervised.add(supervision.recording_id)
        yield row
    yield from (Row(where, None, None, str(name)) for name, where in where_by_id.items() if name not in supervised)


def recording_of(record: dict[str, Any]) -> ParsedRecording:
    """Parse the record of a recording."""
    fields = known_fields(Recording, record)
    fields["sources"] = [known_fields(AudioSource, source) for source in record["sources"]]
    transforms = fields.pop("transforms", None) or []
    # Training resamples the audio itself.
    is_plain = all(each["name"] == "Resample" for each in transforms)
    return ParsedRecording(Recording.from_dict(fields), None if is_plain else without_unused(record))


def without_unused(record: Any) -> Any:
    """Copy a record without the fields, at any depth, that have no bearing on its audio or its text."""
    if isinstance(record, dict):
        return {name: without_unused(value) for name, value in record.items() if name not in _UNUSED_FIELDS}
    return list(map(without_unused, record)) if isinstance(record, list) else record


def sources_in(record: Any) -> Iterator[dict[str, Any]]:
    """Yield every audio source in a record, also those of a mixed cut's tracks and of impulse responses."""
    if isinstance(record, dict):
        yield from record.get("sources") or []
    if isinstance(record, dict | list):
        for value in record.values() if isinstance(record, dict) else record:
            yield from sources_in(value)


def mark_for_rendering(row: Row, rendered: Rendered) -> None:
    """Note in a row that lhotse has to compute its audio."""
    sources = list(sources_in(rendered.description))
    for source in sources:
        _check_type(row, source["type"])
    row.made_from = rendered
    row.audio = str(sources[0]["source"])
    row.is_command = any(source["type"] == "command" for source in sources)
    row.original = original_id(str(row.id))


def original_id(name: str) -> str:
    """Return the id that a supervision had before lhotse perturbed it."""
    return _SUFFIXES_OF_COPIES.sub("", name)


def known_fields(lhotse_class: type, record: dict[str, Any]) -> dict[str, Any]:
    """Keep the fields that the class takes, so that a manifest of a later lhotse, or with a user's own keys, opens."""
    names = _field_names(lhotse_class)
    return _OPTIONAL_FIELDS.get(lhotse_class, {}) | {name: value for name, value in record.items() if name in names}


@cache
def _field_names(lhotse_class: type) -> set[str]:
    return {field.name for field in dataclasses.fields(lhotse_class)} - _UNUSED_FIELDS


@contextmanager
def explaining_faults(where: str) -> Iterator[None]:
    """Turn the errors that a malformed record causes inside the block into `UserError`."""
    try:
        yield
    except UserError:
        raise
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, AssertionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{where}: not as lhotse writes it ({fault}). Write the manifest again.") from None


def row_of_supervision(
    where: str, supervision: SupervisionSegment, recording: ParsedRecording | None, offset: object
) -> Row:
    """Make the row of a supervision whose times count from `offset` seconds into the recording."""
    row = Row(where, None, _text_or_none(supervision.text), str(supervision.id), _text_or_none(supervision.speaker))
    row.start = sum(parse_time(where, "start", each) or 0.0 for each in (offset, supervision.start))
    if -_ROUNDING_SECONDS < row.start < 0:
        row.start = 0.0
    duration = parse_time(where, "duration", supervision.duration)
    row.end = None if duration is None or duration == -1 else row.start + duration
    if recording is None:
        return row
    written_channels = supervision.channel if isinstance(supervision.channel, list) else [supervision.channel]
    channels = [parse_channel(where, each) for each in written_channels]
    source, channel_in_file = _find_channel(row, recording.plain, channels[0])
    if recording.with_transforms:
        mark_for_rendering(row, Rendered(recording.with_transforms, [channel or 0 for channel in channels]))
        return row
    row.audio = str(source.source).strip()
    row.is_command = source.type == "command"
    row.channel = channel_in_file if len(channels) == 1 else None
    return row


def _find_channel(row: Row, recording: Recording, channel: int | None) -> tuple[AudioSource, int]:
    """Return the source that holds a channel of a recording, and the channel's index in that source."""
    for source in recording.sources:
        source_channels = [parse_channel(row.where, each) for each in source.channels]
        if channel in source_channels:
            _check_type(row, source.type)
            return source, source_channels.index(channel)
    raise UserError(f"{row.where}: the recording of '{row.id}' has no channel {channel}. Correct the channel.")


def _check_type(row: Row, source_type: object) -> None:
    if source_type == "shar":
        raise UserError(
            f"{row.where}: the audio of '{row.id}' is in a Shar shard, but none lies beside this file. Name the folder "
            "that `to_shar` wrote, with cuts.000000.jsonl.gz and recording.000000.tar."
        )
    if source_type not in ("file", "command"):
        raise UserError(
            f"{row.where}: the audio of '{row.id}' is a source of type {source_type!r}, and only 'file' and 'command' "
            "can be read. Save the audio to files."
        )


def _text_or_none(value: object) -> str | None:
    return None if value is None else str(value)
