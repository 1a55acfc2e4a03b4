"""lhotse's cuts, or its recordings and supervisions. Each supervision is an utterance."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asr.corpora.sources.json_records import Records
from asr.corpora.sources.rows import Row, Source, parse_channel, parse_time
from asr.errors import UserError


def kind_of(records: Records) -> str | None:
    keys = records[0][1].keys() if records else set()
    if keys & {"supervisions", "tracks"}:
        return "cuts"
    if {"sources", "sampling_rate"} <= keys:
        return "recordings"
    return "supervisions" if {"recording_id", "start", "duration"} <= keys else None


def read_cuts(path: Path, cuts: Records) -> Source:
    rows = []
    for where, cut in cuts:
        with _expecting(where):
            if "recording" not in cut:
                raise UserError(
                    f"{where}: the cut '{cut['id']}' is mixed, padded or has only features. Give cuts of recordings."
                )
            for supervision in cut.get("supervisions") or [{"id": cut["id"], "start": 0, "duration": cut["duration"]}]:
                rows.append(_row(where, supervision, cut["recording"], cut["start"]))
    return Source("lhotse cuts", path, [path], rows)


def read_pair(paths: list[Path], recordings: Records, supervisions: Records) -> Source:
    by_id, rows = dict[str, tuple[str, Any]](), []
    for where, recording in recordings:
        with _expecting(where):
            if (name := recording["id"]) in by_id:
                raise UserError(f"{where}: the id '{name}' is already at {by_id[name][0]}. Remove or rename one.")
            by_id[name] = where, recording
    for where, supervision in supervisions:
        with _expecting(where):
            found = by_id.get(supervision["recording_id"])
            rows.append(_row(where, supervision, found[1] if found else None, 0))
    used = {supervision["recording_id"] for _, supervision in supervisions}
    rows += [Row(where, None, None, str(name)) for name, (where, _) in by_id.items() if name not in used]
    return Source("lhotse recordings and supervisions", paths[0], paths, rows)


@contextmanager
def _expecting(where: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{where}: not as lhotse writes it ({fault}). Write the manifest again.") from None


def _row(where: str, supervision: dict[str, Any], recording: dict[str, Any] | None, offset: object) -> Row:
    text, speaker = (None if supervision.get(key) is None else str(supervision[key]) for key in ("text", "speaker"))
    row = Row(where, None, text, str(supervision["id"]), speaker)
    if recording is None:
        return row
    if any(each["name"] != "Resample" for each in recording.get("transforms") or ()):
        raise UserError(f"{where}: '{row.id}' has transforms. Give the plain recordings; augment.* perturbs them.")
    channels = supervision.get("channel", 0)
    channels = [parse_channel(where, each) for each in (channels if isinstance(channels, list) else [channels])]
    source = next((each for each in recording["sources"] if channels[0] in each["channels"]), None)
    if source is None or source["type"] not in ("file", "command"):
        raise UserError(f"{where}: channel {channels[0]} of '{row.id}' is not in a file. Save the audio to files.")
    row.audio, row.is_command = str(source["source"]).strip(), source["type"] == "command"
    row.channel = source["channels"].index(channels[0]) if len(channels) == 1 else None
    row.start = sum(parse_time(where, "start", each) or 0.0 for each in (offset, supervision["start"]))
    duration = parse_time(where, "duration", supervision["duration"])
    row.end = None if duration in (None, -1) else row.start + (duration or 0)
    return row
