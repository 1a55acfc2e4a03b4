"""Finding a corpus's audio files, making lhotse cuts of them, and writing those to manifests."""

import gzip
import json
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import soundfile
from lhotse import AudioSource, MonoCut, Recording, SupervisionSegment

from asr.audio.faults import AudioFault
from asr.audio.members import member_at
from asr.audio.probe import understated_length
from asr.audio.sndfile import explain
from asr.audio.truncation import WAV_FORMATS, check_header
from asr.data.reading_order import ReadingOrder, reading_order
from asr.data.utterance import Utterance
from asr.errors import UserError, some
from asr.files import atomic
from asr.processes import map_files
from asr.progress import warn

# In order of preference, lossless first. These are the formats that training reads without a decoded copy.
_AUDIO_SUFFIXES = ("wav", "flac", "sph", "ogg", "opus", "mp3")
_TOLERANCE_SECONDS = 0.01  # by which a supervision may differ from its cut
_CUTS_AT_A_TIME = 1000
_JSON = json.JSONEncoder(ensure_ascii=False)


def manifest_path(folder: Path, name: str) -> Path:
    """Return the path of the manifest of the set `name` in a prepared corpus's folder."""
    return folder / f"cuts_{name}.jsonl.gz"


def check_cut(cut: MonoCut) -> None:
    """Refuse a cut that an `Utterance` cannot express, since it would be read wrongly."""

    def refusal(requirement: str) -> UserError:
        return UserError(f"the corpus's cut '{cut.id}' {requirement}. Change its `prepare`.")

    recording = cut.recording if isinstance(cut, MonoCut) else None
    if recording is None or [source.type for source in recording.sources] != ["file"] or recording.transforms:
        raise refusal("must be a MonoCut of one audio file, without transforms")
    if len(cut.supervisions) != 1 or cut.supervisions[0].text is None:
        raise refusal("must have exactly one supervision, with text")
    (supervision,) = cut.supervisions
    if max(abs(supervision.start), abs(supervision.end - cut.duration)) > _TOLERANCE_SECONDS:
        raise refusal("must span just its supervision (see lhotse's trim_to_supervisions)")


def order_of_cuts(cuts: Iterable[MonoCut], where: str = "") -> ReadingOrder:
    """Check a set's cuts and their ids, and return the order to store them in. `where` begins a message."""
    ids = []
    audio = []
    for cut in cuts:
        check_cut(cut)
        ids.append(cut.id)
        audio.append(str(cut.recording.sources[0].source))
    bad = [key for key, count in Counter(ids).items() if count > 1 or key.split() != [key]]
    if bad:
        raise UserError(f"{where}these ids are repeated or hold white space: {some(sorted(bad))}. Rename them.")
    return reading_order(ids, audio)


def utterance_of(cut: MonoCut) -> Utterance:
    """Convert a cut that has passed `check_cut` to the record that training reads."""
    (supervision,) = cut.supervisions
    audio = str(cut.recording.sources[0].source)
    speaker = supervision.speaker or cut.id
    return Utterance(cut.id, supervision.text or "", speaker, audio, cut.start, cut.duration, cut.channel)


def write_manifest(path: Path, cuts: Iterable[MonoCut]) -> None:
    """Write cuts that have passed `check_cut` as a gzipped lhotse manifest."""
    # lhotse would write in the locale's encoding, and fail on a file name that is not valid UTF-8.
    with (
        atomic(path) as scratch,
        scratch.open("wb") as packed,
        gzip.GzipFile(path.name, "wb", compresslevel=1, fileobj=packed) as file,
    ):
        remaining = iter(cuts)
        while part := list(islice(remaining, _CUTS_AT_A_TIME)):
            lines = "".join(_JSON.encode(_record(cut)) + "\n" for cut in part)
            file.write(lines.encode(errors="backslashreplace"))


def _record(cut: MonoCut) -> dict[str, Any]:
    """Return what `cut.to_dict()` does. That copies every value, and takes ten times as long for a plain cut."""
    (supervision,) = cut.supervisions
    if cut.custom or cut.features or supervision.custom or supervision.alignment or cut.recording.has_video:
        return dict(cut.to_dict())
    recording = _fields(cut.recording) | {"sources": list(map(_source_record, cut.recording.sources))}
    return _fields(cut) | {"supervisions": [_fields(supervision)], "recording": recording, "type": "MonoCut"}


def _fields(item: object) -> dict[str, Any]:
    return {name: value for name, value in vars(item).items() if value is not None}


def _source_record(source: AudioSource) -> dict[str, Any]:
    """Describe a file, or a member of a shard. lhotse can read the latter only through a command."""
    member = member_at(str(source.source))
    if member is None:
        return _fields(source)
    command = f"tail -c +{member.offset + 1} {shlex.quote(member.shard)} | head -c {member.size}"
    return _fields(source) | {"type": "command", "source": command}


def _walk(folder: str, ancestors: frozenset[str]) -> Iterator[str]:
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _walk(entry.path, ancestors | {real_path})
            elif not entry.name.startswith("._"):  # macOS adds such a file of metadata beside each one that it copies
                yield entry.path


def files_under(folder: Path) -> list[str]:
    """List all files under a folder, sorted. Links are followed, except those that lead back to a folder above.

    The paths are strings, because making a `Path` of each would take ten times as long.
    """
    try:
        return sorted(_walk(str(folder), frozenset())) if folder.is_dir() else []
    except OSError as error:
        raise UserError(f"{error.filename} cannot be listed ({error.strerror}). Check its permissions.") from None


def audio_among(files: Iterable[str]) -> dict[str, str]:
    """Map each audio file's path without its suffix to the path itself, so that a re-encoded corpus is found too.

    Of files that differ only in their suffix, a lossless one is chosen.
    """
    best: dict[str, tuple[int, str]] = {}
    for file in files:
        stem, _, suffix = file.rpartition(".")
        if suffix.lower() in _AUDIO_SUFFIXES:
            candidate = _AUDIO_SUFFIXES.index(suffix.lower()), file
            best[stem] = min(best.get(stem, candidate), candidate)
    return {stem: file for stem, (_, file) in best.items()}


def index_audio(folder: Path) -> dict[str, Path]:
    """Find the audio files under `folder`. The keys are their paths relative to it, without the suffix."""
    return {stem.removeprefix(f"{folder}/"): Path(file) for stem, file in audio_among(files_under(folder)).items()}


class _Header(NamedTuple):
    channels: int
    sample_rate: int
    samples: int  # that libsndfile reads
    is_overstated: bool
    is_understated: bool


def _read_header(path: str) -> _Header | AudioFault:
    """Read a file's header. A fault is returned, so that the other files are still read."""
    try:
        with soundfile.SoundFile(path) as file:
            is_overstated = check_header(path, file) is not None
            is_understated = file.format in WAV_FORMATS and understated_length(path) is not None
            return _Header(file.channels, file.samplerate, file.frames, is_overstated, is_understated)
    except soundfile.LibsndfileError as error:
        return AudioFault(explain(error))
    except AudioFault as fault:
        return fault


def read_recordings(paths: Iterable[Path | str]) -> list[Recording]:
    """Make a lhotse recording of each audio file, named by its stem. Unreadable files are reported together."""
    files = [str(path) for path in paths]
    recordings = []
    faults = []
    overstated = []
    understated = []
    for file, header in zip(files, map_files("reading headers", _read_header, files), strict=True):
        if isinstance(header, AudioFault):
            faults.append(f"{file} ({header})")
            continue
        stem = os.path.splitext(os.path.basename(file))[0]
        recordings.append(make_recording(stem, file, header.channels, header.sample_rate, header.samples))
        if header.is_overstated:
            overstated.append(file)
        if header.is_understated:
            understated.append(file)
    if faults:
        raise UserError(f"cannot read {len(faults)} audio file(s): {some(faults, 20)}. Restore them.")
    if overstated:
        warn(f"{len(overstated)} file(s) end up to 0.1 s before their headers say, and are kept: {some(overstated)}")
    if understated:
        warn(
            f"{len(understated)} file(s) hold more audio than their headers state, and are read only that far: "
            f"{some(understated, 20)}. Restore them."
        )
    return recordings


def make_recording(name: str, path: str, channels: int, sample_rate: int, samples: int) -> Recording:
    """Make the lhotse recording of one audio file, without opening it."""
    source = AudioSource("file", list(range(channels)), path)
    return Recording(name, [source], sample_rate, samples, samples / sample_rate)


def make_cut(
    name: str, recording: Recording, text: str, speaker: str, start: float = 0.0, duration: float | None = None
) -> MonoCut:
    """Make the cut of one utterance in a recording's first channel. Without a `duration`, it runs to the end."""
    if duration is None:
        duration = recording.duration - start
    supervision = SupervisionSegment(name, recording.id, 0.0, duration, text=text, speaker=speaker)
    return MonoCut(name, start, duration, 0, [supervision], recording=recording)
