"""lhotse manifests, and the light records that training reads instead of cuts."""

import gzip
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import soundfile
from lhotse import AudioSource, MonoCut, Recording, SupervisionSegment

from asr.audio.probe import header_fault
from asr.data.utterance import Utterance
from asr.errors import UserError, some
from asr.processes import map_files

_AUDIO_RANKS = {"wav": 0, "flac": 1, "sph": 2, "ogg": 3, "opus": 4, "mp3": 5}  # lossless first


def manifest_path(folder: Path, name: str) -> Path:
    return folder / f"cuts_{name}.jsonl.gz"


def check_cut(cut: MonoCut) -> None:
    """Refuse what an `Utterance` cannot express, since it would be read wrongly."""
    recording = cut.recording if isinstance(cut, MonoCut) else None
    if recording is None or [source.type for source in recording.sources] != ["file"] or recording.transforms:
        problem = "must be a MonoCut of one audio file, without transforms"
    elif len(cut.supervisions) != 1 or cut.supervisions[0].text is None:
        problem = "must have exactly one supervision, with text"
    elif max(abs(cut.supervisions[0].start), abs(cut.supervisions[0].end - cut.duration)) > 0.01:
        problem = "must span just its supervision (see lhotse's trim_to_supervisions)"
    else:
        return
    raise UserError(f"the corpus's cut '{cut.id}' {problem}. Change its `prepare`.")


def utterance_of(cut: MonoCut) -> Utterance:
    (supervision,) = cut.supervisions
    audio, speaker = str(cut.recording.sources[0].source), supervision.speaker or cut.id
    return Utterance(cut.id, supervision.text or "", speaker, audio, cut.start, cut.duration, cut.channel)


def write_manifest(path: Path, cuts: Iterable[MonoCut]) -> None:
    """What lhotse writes, ten times as fast: its `to_dict` makes deep copies."""
    encode = json.JSONEncoder(default=_set_fields).encode
    with gzip.open(path, "wt", compresslevel=1, encoding="utf-8") as file:
        for cut in cuts:
            extras = cut.custom or cut.features or any(each.custom or each.alignment for each in cut.supervisions)
            file.write(encode(cut.to_dict() if extras else _set_fields(cut) | {"type": "MonoCut"}) + "\n")


def _set_fields(part: object) -> dict[str, object]:
    return {name: value for name, value in vars(part).items() if value is not None}


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _walk(entry.path, above | {real})
            elif not entry.name.startswith("._"):  # macOS adds these companions to copies
                yield entry.path


def files_under(folder: Path) -> list[str]:
    """Sorted, and as text, which is ten times as quick as Path. Follows links, short of going in a circle."""
    try:
        return sorted(_walk(str(folder), frozenset())) if folder.is_dir() else []
    except OSError as error:
        raise UserError(f"{error.filename} cannot be listed ({error.strerror}). Check its permissions.") from None


def audio_among(files: Iterable[str]) -> dict[str, str]:
    """The audio files by path without suffix, since corpora get re-encoded."""
    ranked: dict[str, tuple[int, str]] = {}
    for file in files:
        place, _, suffix = file.rpartition(".")
        if (rank := _AUDIO_RANKS.get(suffix.lower())) is not None:
            ranked[place] = min(ranked.get(place, (rank, file)), (rank, file))
    return {place: file for place, (_, file) in ranked.items()}


def index_audio(folder: Path) -> dict[str, Path]:
    """The audio files under `folder` by relative path without suffix."""
    return {place.removeprefix(f"{folder}/"): Path(file) for place, file in audio_among(files_under(folder)).items()}


def _read_header(path: str) -> tuple[int, int, int] | str:
    """Channels, sample rate and samples, or what is wrong with the file."""
    try:
        with soundfile.SoundFile(path) as file:
            return header_fault(file) or (file.channels, file.samplerate, file.frames)
    except soundfile.LibsndfileError as error:
        return str(error.error_string).rstrip(".")


def read_recordings(paths: Iterable[Path | str]) -> list[Recording]:
    """A recording for each file, named by its stem. Unreadable files are reported together."""
    files, recordings, faults = [str(path) for path in paths], [], []
    for file, header in zip(files, map_files("reading headers", _read_header, files), strict=True):
        if isinstance(header, str):
            faults.append(f"{file} ({header})")
            continue
        (channels, rate, samples), stem = header, os.path.splitext(os.path.basename(file))[0]
        source = AudioSource("file", list(range(channels)), file)
        recordings.append(Recording(stem, [source], rate, samples, samples / rate))
    if faults:
        raise UserError(f"cannot read {len(faults)} audio file(s): {some(faults, 20)}. Restore them.")
    return recordings


def make_cut(
    name: str, recording: Recording, text: str, speaker: str, start: float = 0.0, duration: float | None = None
) -> MonoCut:
    """One utterance, from the recording's first channel."""
    duration = recording.duration - start if duration is None else duration
    supervision = SupervisionSegment(name, recording.id, 0.0, duration, text=text, speaker=speaker)
    return MonoCut(name, start, duration, 0, [supervision], recording=recording)
