"""Checking the rows of a user's files against their audio. Each becomes an utterance, or is listed with a reason."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe
from asr.corpora import naming
from asr.corpora.channels import Take, check_channels
from asr.corpora.probe_store import Audio, probe_all
from asr.corpora.sources.locate import Locator
from asr.corpora.sources.rows import Row, Source
from asr.errors import UserError, some
from asr.text.markers import UNSCORED, is_unscored

OVERSHOOT_SECONDS = 0.5  # by which a segment may end after its audio, as in Kaldi
_ROUNDING_SECONDS = 0.01  # a segment that ends this close before the audio's end was meant to end there
_MISMATCH_SECONDS = 0.5  # a stated duration that is further from the real one gets a warning
_IN_ARCHIVE = re.compile(r"(.+):([0-9]{1,18})")
AUDIO_RULES = 2  # the newest value of corpus.audio_rules


class LocatedRow(NamedTuple):
    """A row, with the audio that it names and what that audio was found to hold."""

    row: Row
    audio: Audio | None  # None if it is missing
    probe: Probe | AudioFault | None
    store: Path  # the folder in the cache for what is found out about audio


@dataclass(slots=True)
class Clip:
    """An utterance that has passed every check. Its text is normalised, and its times are in seconds."""

    id: str
    text: str
    speaker: str | None
    recording: str
    probe: Probe
    start: float
    duration: float
    channel: int


@dataclass(frozen=True)
class RowSettings:
    """The corpus settings that decide what becomes of a row."""

    normalise: Callable[[str], str]
    channel: int | None
    keep_empty: bool
    max_seconds: float
    max_characters: int
    audio_rules: int = AUDIO_RULES


@dataclass
class CheckedSet:
    """What became of the rows of one set. Each row is in exactly one of the first three lists."""

    clips: list[Clip] = field(default_factory=list)
    set_aside: list[tuple[str, str]] = field(default_factory=list)  # the id and the reason
    faults: list[tuple[str, str]] = field(default_factory=list)  # likewise; they stop the run unless skip_bad
    warnings: list[str] = field(default_factory=list)


class _SetAside(Exception):
    """The row has nothing to train on, which is no reason to stop the run."""


class _Unusable(Exception):
    """Something is wrong with the row, which stops the run unless corpus.skip_bad is set."""


def refuse_commands(source: Source) -> None:
    """Raise `UserError` if the audio of any row is a shell command."""
    commands = [row for row in source.rows if row.is_command]
    if commands:
        raise UserError(
            f"{commands[0].where}: the audio of {some([repr(row.id) for row in commands], 1)} is a shell command, "
            "and none was run. If you trust this file, set corpus.allow_commands=true."
        )


def locate(source: Source, root: str | None, store: Path) -> tuple[list[LocatedRow], list[str]]:
    """Find and probe the audio of each row. Returns the rows with their audio, and warnings."""
    locator = Locator(source.folder, root)
    found: dict[tuple[str | None, bool], Audio | None] = {}
    for row in source.rows:
        if (row.audio, row.is_command) not in found:
            found[row.audio, row.is_command] = _find_audio(row, locator)
    probes = probe_all(store, source.path.absolute(), filter(None, found.values()))
    located = []
    for row in source.rows:
        audio = found[row.audio, row.is_command]
        located.append(LocatedRow(row, audio, probes[audio] if audio else None, store))
    warnings = []
    count = locator.found_with_other_suffix
    if count:
        warnings.append(f"{count} audio files were found under another suffix than {source.path} gives")
    return located, warnings


def _find_audio(row: Row, locator: Locator) -> Audio | None:
    if not row.audio:
        return None
    if row.is_command:
        return Audio(row.audio, is_command=True)
    if in_archive := _IN_ARCHIVE.fullmatch(row.audio):
        archive = locator.find(in_archive[1])
        # A name such as "call 10:30" may also be that of a file without its suffix.
        if archive and os.path.splitext(archive)[1] == os.path.splitext(in_archive[1])[1]:
            return Audio(f"{archive}:{in_archive[2]}", offset=int(in_archive[2]))
    path = locator.find(row.audio)
    return Audio(path) if path else None


def by_first_rules(located: LocatedRow) -> LocatedRow:
    """Give a row the audio that corpus.audio_rules=1 finds: none in an archive, and no more than a header states."""
    audio, probe = located.audio, located.probe
    if audio and audio.offset is not None:
        return located._replace(audio=None, probe=None)
    if not audio or audio.is_command or not isinstance(probe, Probe) or probe.stated_samples is None:
        return located
    if not 0 < probe.stated_samples < probe.samples:
        return located._replace(probe=AudioFault("its header has a wrong length, and corpus.audio_rules=1"))
    return located._replace(probe=probe._replace(path=audio.name, samples=probe.stated_samples, stated_samples=None))


def unreadable_before(located: Sequence[LocatedRow], reasons: Mapping[str, str]) -> set[Audio]:
    """Return the audio whose fault is among the `reasons`, by id, for which a run has set aside rows of this set."""
    if not reasons:
        return set()
    recordings = naming.recording_ids([each.row for each in located], [each.audio for each in located])
    unreadable = set()
    for (row, audio, *_), recording in zip(located, recordings, strict=True):
        reason = reasons.get(naming.utterance_id(row, recording), "")
        # `_clip` puts the file's path before its fault. The folder is not compared, since a corpus may be moved.
        if audio and f"{os.path.basename(audio.name)}: " in reason:
            unreadable.add(audio)
    return unreadable


def keep_unreadable(located: LocatedRow, unreadable: Collection[Audio]) -> LocatedRow:
    """Give a row a fault if its audio can be read now, but was `unreadable` when the run started."""
    if located.audio in unreadable and isinstance(located.probe, Probe):
        return located._replace(probe=AudioFault("could not be read when this run started, so it stays set aside"))
    return located


def check_rows(located: Sequence[LocatedRow], settings: RowSettings) -> CheckedSet:
    """Check the rows of one set, and turn the usable ones into clips. Raises `UserError` if an id is repeated."""
    _fill_in_zero_offsets(located)
    recordings = naming.recording_ids([each.row for each in located], [each.audio for each in located])
    checked = CheckedSet()
    where_by_id: dict[str, str] = {}
    kept: list[tuple[Row, Clip]] = []
    for each, recording in zip(located, recordings, strict=True):
        row = each.row
        name = naming.utterance_id(row, recording)
        if name in where_by_id:
            raise UserError(f"{row.where}: the id '{name}' is already at {where_by_id[name]}. Remove or rename one.")
        where_by_id[name] = row.where
        try:
            kept.append((row, _clip(name, recording, each, settings)))
        except _SetAside as reason:
            checked.set_aside.append((name, f"{reason} ({row.where})"))
        except _Unusable as fault:
            checked.faults.append((name, f"{fault} ({row.where})"))
    checked.clips = [clip for _, clip in kept]
    if kept:
        checked.warnings += _settle_channels(kept, settings, located[0].store)
    checked.warnings += _warnings_about_headers(kept)
    checked.warnings += _warnings_about_whole_files(kept) + _warnings_about_blank_starts(kept)
    return checked


def _settle_channels(kept: Sequence[tuple[Row, Clip]], settings: RowSettings, store: Path) -> list[str]:
    """Move each segment without a named channel to the one that it is spoken on. Returns warnings."""
    takes = []
    for row, clip in kept:
        if clip.probe.channels > 1:
            is_named = _named_channel(row, settings) is not None
            is_segment = row.start is not None or row.end is not None
            takes.append(Take(clip.id, clip.probe, clip.start, clip.duration, clip.channel, is_named, is_segment))
    moved, warnings = check_channels(takes, store, may_move=settings.audio_rules > 1)
    for _, clip in kept:
        clip.channel = moved.get(clip.id, clip.channel)
    return warnings


def _warnings_about_headers(kept: Sequence[tuple[Row, Clip]]) -> list[str]:
    """Count and name the WAV files whose headers state a wrong length."""
    lacking: dict[str | None, str] = {}
    longer: dict[str | None, str] = {}
    for row, clip in kept:
        probe = clip.probe
        if probe.stated_samples is None:
            continue
        stated = probe.stated_samples / probe.sample_rate
        real = probe.samples / probe.sample_rate
        if real < stated:
            lacking[row.audio] = f"{row.audio} (by {1000 * (stated - real):.0f} ms)"
        else:
            longer[row.audio] = f"{row.audio} ({real:.2f} s, not {stated:.2f} s)"
    findings = [
        (lacking, "are slightly shorter than their headers state, and are kept"),
        (longer, "hold more audio than their headers state, and are read whole"),
    ]
    return [f"{len(files)} file(s) {what}: {some(list(files.values()))}" for files, what in findings if files]


def _fill_in_zero_offsets(located: Sequence[LocatedRow]) -> None:
    """Treat a row with only a duration as the first segment of a segmented file. NeMo leaves out an offset of 0."""
    segmented = {each.audio for each in located if each.row.start is not None}
    for row, audio, *_ in located:
        if row.start is None and row.stated_seconds and audio in segmented:
            row.start = 0.0
            row.end = row.stated_seconds
            row.stated_seconds = None


def _warnings_about_whole_files(kept: Sequence[tuple[Row, Clip]]) -> list[str]:
    """Warn of signs that rows which take a whole file were meant to be segments of it."""
    mismatched = []
    texts_by_audio = defaultdict(set)
    for row, clip in kept:
        if row.start is None:
            texts_by_audio[clip.probe.path, clip.channel].add(clip.text)
        if row.stated_seconds and abs(row.stated_seconds - clip.duration) > _MISMATCH_SECONDS:
            mismatched.append(clip.id)
    shared = [path for (path, _), texts in texts_by_audio.items() if len(texts) > 1]
    warnings = []
    if mismatched:
        warnings.append(
            f"{len(mismatched)} files are not as long as their stated duration, and are used whole: {some(mismatched)}"
        )
    if shared:
        warnings.append(
            f"rows with different transcripts each take all of {some(shared, 3)}. If they are segments of it, give "
            "their times in seconds, in columns named start and end."
        )
    return warnings


def _warnings_about_blank_starts(kept: Sequence[tuple[Row, Clip]]) -> list[str]:
    names = [clip.id for row, clip in kept if row.start_is_blank]
    if not names:
        return []
    return [f"{len(names)} segments have an end but an empty start, and are taken to start at 0 s: {some(names)}"]


def _clip(name: str, recording: str, located: LocatedRow, settings: RowSettings) -> Clip:
    """Check one row and make its clip. Raises `_SetAside` or `_Unusable` if it cannot be kept."""
    row, audio, probe, _ = located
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
    # Kaldi's convention for an unknown speaker is to repeat the utterance's id.
    speaker = naming.without_spaces(row.speaker) if row.speaker and row.speaker != row.id else None
    return Clip(name, text, speaker, recording, probe, first / probe.sample_rate, duration, channel)


def _channel(row: Row, probe: Probe, settings: RowSettings) -> int:
    if probe.channels == 1:
        return 0
    named = _named_channel(row, settings)
    return probe.main_channel if named is None else named


def _named_channel(row: Row, settings: RowSettings) -> int | None:
    of_recording = row.recording_channel if settings.audio_rules > 1 else None
    return next((channel for channel in (row.channel, of_recording, settings.channel) if channel is not None), None)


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
