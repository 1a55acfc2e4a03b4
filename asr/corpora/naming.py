"""Making ids for recordings and utterances where the user's files give none."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from asr.corpora.probe_store import Audio
from asr.corpora.sources.rows import Row, has_audio_suffix


class RecordingNames:
    """Names each recording of a set by its file's stem, with as much more of the path as tells it from others.

    Args:
        rows: Every row of the set, with its audio.
    """

    def __init__(self, rows: Iterable[tuple[Row, Audio | None]]) -> None:
        paths, self._need_suffix = _distinct_paths(rows)
        counts = Counter(map(os.path.basename, paths))
        self._ambiguous = {stem for stem, count in counts.items() if count > 1}
        ambiguous = [path for path in paths if os.path.basename(path) in self._ambiguous]
        extremes = [choose(map(_levels, ambiguous), default=[]) for choose in (min, max)]
        self._common_levels = len(os.path.commonprefix(extremes))  # noqa: RUF071 (these are lists of folders)

    def of(self, row: Row, audio: Audio | None) -> str:
        """Return the name of a row's recording."""
        path = _path_without_suffix(row, audio)
        if audio and path in self._need_suffix:
            path = audio.name
        stem = os.path.basename(path)
        return without_spaces("-".join(_levels(path)[self._common_levels :]) if stem in self._ambiguous else stem)


def recording_ids(rows: Sequence[Row], audio: Sequence[Audio | None]) -> list[str]:
    """Name the recording of each of a few rows, which make up a whole set."""
    return list(map(RecordingNames(zip(rows, audio, strict=True)).of, rows, audio))


def _levels(path: str) -> list[str]:
    return os.path.join(os.sep, path).split(os.sep)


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
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def without_spaces(name: str) -> str:
    """Replace white space by underscores, since spaces separate the fields of transcript files."""
    return "_".join(name.split())


def _distinct_paths(rows: Iterable[tuple[Row, Audio | None]]) -> tuple[set[str], set[str]]:
    """Return the rows' audio paths, which keep their suffix only where two files differ in nothing else.

    The second set holds what such files have in common.
    """
    paths = set()
    first_files: dict[str, Audio] = {}
    need_suffix = set()
    for row, audio in rows:
        if row.excerpt_of:  # it has an id, and no file of its own
            continue
        bare_path = _path_without_suffix(row, audio)
        if audio is None or audio.is_command:
            paths.add(bare_path)
        elif first_files.setdefault(bare_path, audio) != audio:
            need_suffix.add(bare_path)
            paths.add(audio.name)
    paths.update(file.name if bare_path in need_suffix else bare_path for bare_path, file in first_files.items())
    return paths, need_suffix


def _path_without_suffix(row: Row, audio: Audio | None) -> str:
    if row.is_command or row.excerpt_of or not row.audio:
        return row.id or re.sub(r"\.(txt|lab)$", "", row.where, flags=re.IGNORECASE)
    path = audio.name if audio else row.audio
    return path.rpartition(".")[0] if has_audio_suffix(path) else path
