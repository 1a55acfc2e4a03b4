"""Checking the rows of a user's files against their audio. Each becomes an utterance, or is listed with a reason."""

import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe
from asr.corpora import naming
from asr.corpora.channels import Take, check_channels
from asr.corpora.clips import Clip
from asr.corpora.findings import Findings
from asr.corpora.locating import LocatedRow, LocatedSet
from asr.corpora.probe_store import Audio
from asr.corpora.sources.rows import Row, Source
from asr.corpora.sources.stored_rows import StoredRows
from asr.errors import UserError, some
from asr.text.markers import UNSCORED, is_unscored

OVERSHOOT_SECONDS = 0.5  # by which a segment may end after its audio, as in Kaldi
_ROUNDING_SECONDS = 0.01  # a segment that ends this close before the audio's end was meant to end there


@dataclass(frozen=True)
class RowSettings:
    """The corpus settings that decide what becomes of a row."""

    normalise: Callable[[str], str]
    channel: int | None
    keep_empty: bool
    max_seconds: float
    max_characters: int
    no_speaker: Collection[str]

    @cached_property
    def unknown_speakers(self) -> set[str]:
        return {label.casefold() for label in self.no_speaker}


@dataclass
class CheckedSet:
    """What became of the rows of one set. Each row is in exactly one of the first three lists."""

    clips: list[Clip] = field(default_factory=list)
    set_aside: list[tuple[str, str]] = field(default_factory=list)  # the id and the reason
    faults: list[tuple[str, str]] = field(default_factory=list)  # likewise; they stop the run unless skip_bad
    warnings: list[str] = field(default_factory=list)
    originals: dict[str, str] = field(default_factory=dict)  # for the id of each perturbed copy, that of its original


class _SetAside(Exception):
    """The row has nothing to train on, which is no reason to stop the run."""


class _Unusable(Exception):
    """Something is wrong with the row, which stops the run unless corpus.skip_bad is set."""


def refuse_commands(source: Source) -> None:
    """Raise `UserError` if the audio of any row is a shell command."""
    if StoredRows.of(source.rows).has_commands:
        first = next(row for row in source.rows if row.is_command)
        names = [repr(row.id) for row in source.rows if row.is_command]
        raise UserError(
            f"{first.where}: the audio of {some(names, 1)} is a shell command, "
            "and none was run. If you trust this file, set corpus.allow_commands=true."
        )


def check_rows(located: LocatedSet, settings: RowSettings) -> CheckedSet:
    """Check the rows of one set, and turn the usable ones into clips. Raises `UserError` if an id is repeated."""
    checked = CheckedSet()
    findings = Findings()
    takes = []
    names: set[str] = set()
    for name, recording, each in _named(located):
        row = each.row
        if name in names:
            first = next(other.row for other_name, _, other in _named(located) if other_name == name)
            raise UserError(f"{row.where}: the id '{name}' is already at {first.where}. Remove or rename one.")
        names.add(name)
        if row.id and row.original:
            checked.originals[naming.without_spaces(row.id)] = naming.without_spaces(row.original)
        try:
            clip = _clip(name, recording, each, settings)
        except _SetAside as reason:
            checked.set_aside.append((name, f"{reason} ({row.where})"))
        except _Unusable as fault:
            checked.faults.append((name, f"{fault} ({row.where})"))
        else:
            checked.clips.append(clip)
            findings.add(row, clip)
            if clip.probe.channels > 1:
                takes.append(_take(row, clip, settings))
    moved, warnings = check_channels(takes, located.store)
    for clip in checked.clips:
        clip.channel = moved.get(clip.id, clip.channel)
    checked.warnings = warnings + findings.warnings()
    return checked


def _named(located: LocatedSet) -> Iterator[tuple[str, str, LocatedRow]]:
    """Yield each row with the ids of its utterance and of its recording."""
    segmented: set[Audio | None] | None = None
    for each in located:
        row = each.row
        if row.start is None and row.stated_seconds:
            if segmented is None:
                segmented = {other.audio for other in located if other.row.start is not None}
            if each.audio in segmented:  # NeMo leaves out an offset of 0
                row.start, row.end, row.stated_seconds = 0.0, row.stated_seconds, None
        recording = located.recording_names.of(row, each.audio)
        yield naming.utterance_id(row, recording), recording, each


def _take(row: Row, clip: Clip, settings: RowSettings) -> Take:
    is_named = _named_channel(row, settings) is not None
    is_segment = row.start is not None or row.end is not None
    may_move = is_segment and not is_named and not row.stays_on_channel
    return Take(clip.id, clip.probe, clip.start, clip.duration, clip.channel, is_named, is_segment, may_move)


def _clip(name: str, recording: str, located: LocatedRow, settings: RowSettings) -> Clip:
    """Check one row and make its clip. Raises `_SetAside` or `_Unusable` if it cannot be kept."""
    row, audio, probe, source = located
    if row.text is None or not (row.text or row.audio):
        raise _SetAside("has no transcript")
    if row.fault:
        raise _Unusable(row.fault)
    if audio is None or probe is None:
        raise _Unusable(f"{row.audio} is missing" if row.audio else "has a transcript, but its audio is missing")
    if isinstance(probe, AudioFault):
        raise _Unusable(f"{audio.name}: {probe}")
    if len(row.text) > settings.max_characters:
        limit = f"corpus.max_characters={settings.max_characters}"
        raise _Unusable(f"its transcript has {len(row.text)} characters, over the limit {limit}")
    first, stop = _span(row, probe)
    duration = (stop - first) / probe.sample_rate
    if duration > settings.max_seconds:
        raise _Unusable(
            f"lasts {duration:.1f} s, over the limit corpus.max_seconds={settings.max_seconds:g}: cut it into segments"
        )
    channel = _channel(row, probe, settings)
    if channel >= probe.channels:
        raise _Unusable(f"{audio.name} has no channel {channel}, counting from 0")
    text = settings.normalise(row.text)
    if not text and is_unscored(row.text):
        raise _SetAside(f"is marked {UNSCORED}")
    if not text and not settings.keep_empty:
        raise _SetAside("has an empty transcript, and corpus.keep_empty=false")
    start = first / probe.sample_rate
    return Clip(name, text, _speaker(row, settings), recording, probe, start, duration, channel, source)


def _speaker(row: Row, settings: RowSettings) -> str | None:
    # Kaldi's convention for an unknown speaker is to repeat the utterance's id.
    if not row.speaker or row.speaker == row.id or row.speaker.casefold() in settings.unknown_speakers:
        return None
    return sys.intern(naming.without_spaces(row.speaker))


def _channel(row: Row, probe: Probe, settings: RowSettings) -> int:
    if probe.channels == 1:
        return 0
    named = _named_channel(row, settings)
    return probe.main_channel if named is None else named


def _named_channel(row: Row, settings: RowSettings) -> int | None:
    return next((each for each in (row.channel, row.recording_channel, settings.channel) if each is not None), None)


def _span(row: Row, probe: Probe) -> tuple[int, int]:
    """Return the index of a row's first sample, and the index after its last."""
    units_per_second = probe.sample_rate if row.in_samples else 1
    length = probe.samples / probe.sample_rate
    start = (row.start or 0) / units_per_second
    end = length if row.end is None or row.end == -1 else row.end / units_per_second
    if end > length + OVERSHOOT_SECONDS:
        raise _Unusable(f"the segment ends at {end:g} s, after its audio, which lasts {length:g} s")
    first = round(min(max(start, 0), length) * probe.sample_rate)
    stop = probe.samples if end > length - _ROUNDING_SECONDS else round(max(end, 0) * probe.sample_rate)
    if start < 0 or first >= stop:
        raise _Unusable(f"the segment from {start:g} to {end:g} s is not within its audio, which lasts {length:g} s")
    return first, stop
