"""Making ids for recordings and utterances where the user's files give none."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from asr.corpora.probe_store import Audio
from asr.corpora.sources.rows import Row, has_audio_suffix


def recording_ids(rows: Sequence[Row], audio: Sequence[Audio | None]) -> list[str]:
    """Name the recording of each row by its file's stem, with as much more of the path as tells it from others."""
    paths = _paths_without_needless_suffix(rows, audio)
    paths_by_stem = defaultdict(set)
    for path in paths:
        paths_by_stem[os.path.basename(path)].add(path)
    ambiguous = [path for group in paths_by_stem.values() if len(group) > 1 for path in group]
    parts = {path: os.path.join(os.sep, path).split(os.sep) for path in ambiguous}
    common_levels = len(os.path.commonprefix(list(parts.values())))  # noqa: RUF071 (these are lists of folders)
    long_names = {path: "-".join(parts[path][common_levels:]) for path in ambiguous}
    return [without_spaces(long_names.get(path) or os.path.basename(path)) for path in paths]


def utterance_id(row: Row, recording: str) -> str:
    """Return the row's own id, or else its recording's, followed by a start and a channel that are not 0."""
    if row.id:
        name = without_spaces(row.id)
    else:
        name = recording
        if row.start:
            samples_or_milliseconds = row.start if row.in_samples else row.start * 1000
            name += f"-{round(samples_or_milliseconds):08}"
        if row.channel:
            name += f"-{row.channel}"
    return name.encode(errors="backslashreplace").decode()


def without_spaces(name: str) -> str:
    """Replace white space by underscores, since spaces separate the fields of transcript files."""
    return "_".join(name.split())


def _paths_without_needless_suffix(rows: Sequence[Row], audio: Sequence[Audio | None]) -> list[str]:
    """Return each row's audio path, keeping its suffix only where two files differ in nothing else."""
    bare_paths = list(map(_path_without_suffix, rows, audio))
    files_by_bare_path = defaultdict(set)
    for bare_path, file in zip(bare_paths, audio, strict=True):
        if file and not file.is_command:
            files_by_bare_path[bare_path].add(file)
    return [
        file.name if file and len(files_by_bare_path[bare_path]) > 1 else bare_path
        for bare_path, file in zip(bare_paths, audio, strict=True)
    ]


def _path_without_suffix(row: Row, audio: Audio | None) -> str:
    if row.is_command or not row.audio:
        return row.id or re.sub(r"\.(txt|lab)$", "", row.where, flags=re.IGNORECASE)
    path = audio.name if audio else row.audio
    return path.rpartition(".")[0] if has_audio_suffix(path) else path
