"""Reading lhotse's cuts. Each supervision is an utterance, and its audio is what lhotse would load for its span."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lhotse import MonoCut, SupervisionSegment
from lhotse.cut import MixedCut, MixTrack, PaddingCut

from asr.corpora.sources.json_records import Records
from asr.corpora.sources.lhotse_manifests import (
    ParsedRecording,
    explaining_faults,
    known_fields,
    mark_for_rendering,
    recording_of,
    row_of_supervision,
    without_unused,
)
from asr.corpora.sources.rows import Rendered, Row, Source
from asr.errors import UserError

_OVERLAP_SECONDS = 0.001  # tracks that were appended overlap by less than this, through rounding
_OVERSHOOT_SECONDS = 0.05  # a supervision may reach this far beyond its track, and still count as whole


def read_cuts(path: Path, records: Records) -> Source:
    """Make a row of each supervision of each cut, and a row without a transcript of a cut that has none."""
    return Source("lhotse cuts", path, [path], rows_of_cuts(records), has_cuts=True)


def rows_of_cuts(records: Records) -> Iterator[Row]:
    """Yield the rows of cuts whose audio is in files."""
    for where, record in records:
        with explaining_faults(where):
            rows = list(_rows_of_cut(where, record))
        yield from rows or [Row(where, None, None, str(record.get("id", where)))]


def _rows_of_cut(where: str, record: dict[str, Any]) -> Iterator[Row]:
    if "tracks" in record:
        yield from _rows_of_mix(where, record)
    elif "recording" in record:
        start = known_fields(MonoCut, record)["start"]
        recording = recording_of(record["recording"])
        for each in record.get("supervisions") or []:
            supervision = SupervisionSegment.from_dict(known_fields(SupervisionSegment, each))
            if _leaves_channel_to_cut(supervision, record.get("channel")):
                yield _row_on_channel(where, supervision, recording, start, record["channel"])
            else:
                yield row_of_supervision(where, supervision, recording, start)
    elif "feat_value" not in record:  # which marks a cut of padding
        raise _only_features(where, record["id"])


def _leaves_channel_to_cut(supervision: SupervisionSegment, cut_channel: object) -> bool:
    """Tell whether a cut has one channel, and its supervision has several or only lhotse's default of 0."""
    is_open = supervision.channel == 0 or isinstance(supervision.channel, list)
    return isinstance(cut_channel, int) and is_open and supervision.channel != cut_channel


def _row_on_channel(
    where: str, supervision: SupervisionSegment, recording: ParsedRecording, start: object, channel: int
) -> Row:
    row = row_of_supervision(where, replace(supervision, channel=channel), recording, start)
    with suppress(UserError):  # the first release refused such a cut, so no run has started on it
        row.by_first_rules = row_of_supervision(where, supervision, recording, start)
    return row


def _only_features(where: str, name: str) -> UserError:
    return UserError(f"{where}: the cut '{name}' has only features, and no audio. Give cuts of recordings.")


def _rows_of_mix(where: str, record: dict[str, Any]) -> Iterator[Row]:
    """Yield the rows of a cut that was padded, appended or mixed. Only speech that the mixing changes is rendered."""
    description = without_unused(record)
    mix = MixedCut.from_dict(without_unused(record))  # lhotse takes apart the record that it is given
    # The first versions of lhotse mute no track. Later ones may add a muted one that the record's tracks lack.
    tracks = [
        (track, track_record["cut"])
        for track, track_record in zip(mix.tracks, record["tracks"], strict=False)
        if not track_record.get("mute") and not isinstance(track.cut, PaddingCut)
    ]
    for track, cut_record in tracks:
        if not track.cut.has_recording:
            raise _only_features(where, track.cut.id)
        others = [other for other, _ in tracks if other is not track]
        keeps_its_samples = track.snr is None and not mix.transforms and not isinstance(track.cut, MixedCut)
        for index, supervision in enumerate(track.cut.supervisions):
            if supervision.text is None:  # such as the description of a piece of music that was mixed in
                continue
            start, end = track.offset + supervision.start, track.offset + supervision.end
            if keeps_its_samples and not any(_overlaps(other, start, end) for other in others):
                yield from _rows_of_cut(where, cut_record | {"supervisions": [cut_record["supervisions"][index]]})
            else:
                yield _mixed_row(where, supervision, track, description)


def _overlaps(track: MixTrack, start: float, end: float) -> bool:
    return min(end, track.offset + track.cut.duration) - max(start, track.offset) > _OVERLAP_SECONDS


def _mixed_row(where: str, supervision: SupervisionSegment, track: MixTrack, description: dict[str, Any]) -> Row:
    row = row_of_supervision(where, supervision, None, track.offset)
    if supervision.start < -_OVERSHOOT_SECONDS or supervision.end > track.cut.duration + _OVERSHOOT_SECONDS:
        row.fault = "only a part of it is in its mixed cut: mix whole supervisions, as trim_to_supervisions gives them"
        return row
    row.start = max(row.start or 0.0, 0.0)
    track_channels = getattr(track.cut, "channel", None)
    if isinstance(track_channels, list) and supervision.channel in track_channels:
        row.channel = track_channels.index(supervision.channel)
    mark_for_rendering(row, Rendered(description, None))
    return row
