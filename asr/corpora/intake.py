"""From the rows of a user's files to utterances that can be read. Each row is either kept or listed with a reason."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from asr.audio.probe import Probe
from asr.corpora.probe_store import Audio, probe_all
from asr.corpora.sources.locate import Locator
from asr.corpora.sources.rows import Row, Source, has_audio_suffix
from asr.errors import UserError, some

_OVERSHOOT = 0.5  # seconds by which a segment may end after its audio, as in Kaldi
_ROUNDING = 0.01  # a segment that ends this close before the audio's end was meant to end there
_LENGTH_MISMATCH = 0.5


class Located(NamedTuple):
    row: Row
    audio: Audio | None  # None if it is missing
    probe: Probe | str | None


@dataclass(slots=True)
class Clip:
    id: str
    text: str
    speaker: str | None
    recording: str
    probe: Probe
    start: float
    duration: float
    channel: int


@dataclass(frozen=True)
class Rules:
    normalise: Callable[[str], str]
    channel: int | None
    keep_empty: bool
    max_seconds: float
    max_characters: int


@dataclass
class Intake:
    clips: list[Clip] = field(default_factory=list)
    set_aside: list[tuple[str, str]] = field(default_factory=list)  # id and reason
    faults: list[tuple[str, str]] = field(default_factory=list)  # the same, but these need the user's consent
    warnings: list[str] = field(default_factory=list)


class _Unusable(Exception):
    pass


def refuse_commands(source: Source) -> None:
    if commands := [row for row in source.rows if row.is_command]:
        raise UserError(
            f"{commands[0].where}: the audio of {some([repr(row.id) for row in commands], 1)} is a shell command, "
            "and none was run. If you trust this file, set corpus.allow_commands=true."
        )


def locate(source: Source, root: str | None, store: Path) -> tuple[list[Located], list[str]]:
    """Each row's audio, and warnings."""
    locator, found = Locator(source.folder, root), dict[tuple[str | None, bool], Audio | None]()
    for row in source.rows:
        if (key := (row.audio, row.is_command)) not in found:
            name = row.audio if row.is_command or row.audio is None else locator.find(row.audio)
            found[key] = Audio(name, row.is_command) if name else None
    probes = probe_all(store, source.path.absolute(), filter(None, found.values()))
    audio = (found[row.audio, row.is_command] for row in source.rows)
    located = [Located(row, each, each and probes[each]) for row, each in zip(source.rows, audio, strict=True)]
    count = locator.other_suffix
    return located, [f"{count} audio files were found under another suffix than {source.path} gives"] * bool(count)


def take_in(located: Sequence[Located], rules: Rules) -> Intake:
    recordings = _recording_names(_file_names(located))
    intake, places, mismatched = Intake(), dict[str, str](), []
    whole_texts = defaultdict(set)
    in_pieces = {each.audio for each in located if each.row.start is not None}
    for each, recording in zip(located, recordings, strict=True):
        row = each.row
        if row.start is None and row.stated_seconds and each.audio in in_pieces:  # NeMo leaves out an offset of 0
            row.start, row.end, row.stated_seconds = 0.0, row.stated_seconds, None
        name = _utterance_id(row, recording)
        if name in places:
            raise UserError(f"{row.where}: the id '{name}' is already at {places[name]}. Remove or rename one.")
        places[name] = row.where
        try:
            clip = _clip(name, recording, each, rules)
        except _Unusable as fault:
            intake.faults.append((name, f"{fault} ({row.where})"))
            continue
        if isinstance(clip, str):
            intake.set_aside.append((name, f"{clip} ({row.where})"))
            continue
        intake.clips.append(clip)
        if row.start is None:
            whole_texts[clip.probe.path, clip.channel].add(clip.text)
        if row.stated_seconds and abs(row.stated_seconds - clip.duration) > _LENGTH_MISMATCH:
            mismatched.append(name)
    if mismatched:
        intake.warnings.append(
            f"{len(mismatched)} files are not as long as their stated duration, and are used whole: {some(mismatched)}"
        )
    if shared := [path for (path, _), texts in whole_texts.items() if len(texts) > 1]:
        intake.warnings.append(
            f"rows with different transcripts each take all of {some(shared, 3)}. If they are segments of it, give "
            "their times in seconds, in columns named start and end."
        )
    return intake


def _file_names(located: Sequence[Located]) -> list[str]:
    """A suffix stays only where two files differ in nothing else."""
    names, files = list(map(_file_name, located)), defaultdict(set)
    for name, each in zip(names, located, strict=True):
        files[name].update([each.audio] if each.audio and not each.row.is_command else [])
    return [
        each.audio.name if each.audio and len(files[name]) > 1 else name
        for name, each in zip(names, located, strict=True)
    ]


def _file_name(each: Located) -> str:
    """Without its suffix."""
    if each.row.is_command or not each.row.audio:
        return each.row.id or re.sub(r"\.(txt|lab)$", "", each.row.where, flags=re.IGNORECASE)
    name = each.audio.name if each.audio else str(each.row.audio)
    return name.rpartition(".")[0] if has_audio_suffix(name) else name


def _recording_names(files: list[str]) -> list[str]:
    """The stems. Where two files share one, their folders come before it."""
    by_stem = defaultdict(set)
    for file in files:
        by_stem[os.path.basename(file)].add(file)
    shared = [file for group in by_stem.values() if len(group) > 1 for file in group]
    parts = {file: os.path.join(os.sep, file).split(os.sep) for file in shared}
    common = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*parts.values(), strict=False)))
    names = {file: "-".join(parts[file][common:]) for file in shared}
    return ["_".join((names.get(file) or os.path.basename(file)).split()) for file in files]


def _utterance_id(row: Row, recording: str) -> str:
    if row.id:
        name = "_".join(row.id.split())
    else:
        name = recording + (f"-{round(row.start * (1 if row.in_samples else 1000)):08}" if row.start else "")
        name += f"-{row.channel}" if row.channel else ""
    return name.encode(errors="backslashreplace").decode()


def _clip(name: str, recording: str, located: Located, rules: Rules) -> Clip | str:
    """Or why it is set aside."""
    row, audio, probe = located
    if row.text is None or not (row.text or row.audio):
        return "has no transcript"
    if audio is None or probe is None:
        raise _Unusable(f"{row.audio} is missing" if row.audio else "has a transcript, but its audio is missing")
    if isinstance(probe, str):
        raise _Unusable(f"{audio.name}: {probe}")
    if len(row.text) > rules.max_characters:
        limit = f"corpus.max_characters={rules.max_characters}"
        raise _Unusable(f"its transcript has {len(row.text)} characters, over the limit {limit}")
    first, last = _span(row, probe)
    if (duration := (last - first) / probe.rate) > rules.max_seconds:
        raise _Unusable(
            f"lasts {duration:.1f} s, over the limit corpus.max_seconds={rules.max_seconds:g}: cut it into segments"
        )
    wanted = next(each for each in (row.channel, rules.channel, probe.voiced_channel) if each is not None)
    if (channel := wanted if probe.channels > 1 else 0) >= probe.channels:
        raise _Unusable(f"{audio.name} has no channel {channel}, counting from 0")
    if not (text := rules.normalise(row.text)) and not rules.keep_empty:
        return "has an empty transcript, and corpus.keep_empty=false"
    speaker = "_".join(row.speaker.split()) if row.speaker and row.speaker != row.id else None
    return Clip(name, text, speaker, recording, probe, first / probe.rate, duration, channel)


def _span(row: Row, probe: Probe) -> tuple[int, int]:
    """The first sample, and the one after the last."""
    unit, length = probe.rate if row.in_samples else 1, probe.samples / probe.rate
    start, end = (row.start or 0) / unit, length if row.end in (None, -1) else (row.end or 0) / unit
    if end > length + _OVERSHOOT:
        raise _Unusable(f"the segment ends at {end:g} s, after its audio, which lasts {length:g} s")
    first = round(min(max(start, 0), length) * probe.rate)
    last = probe.samples if end > length - _ROUNDING else round(max(end, 0) * probe.rate)
    if start < 0 or first >= last:
        raise _Unusable(f"the segment from {start:g} to {end:g} s is not within its audio, which lasts {length:g} s")
    return first, last
