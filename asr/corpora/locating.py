"""Finding and probing the audio that the rows of a set name."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe
from asr.corpora import naming
from asr.corpora.probe_store import Audio, probe_all
from asr.corpora.sources.locate import Locator
from asr.corpora.sources.rows import Row, Source

_IN_ARCHIVE = re.compile(r"(.+):([0-9]{1,18})")

_Written = str | tuple[str]  # a path as a manifest has it, or a command in a tuple of its own


class Found(NamedTuple):
    """The audio that a row names, and what it was found to hold."""

    audio: Audio | None = None  # None if it is missing
    probe: Probe | AudioFault | None = None


_Kept = Found | Probe  # a file that is read in place is kept as its probe alone, which saves a third of the memory


def _compact(found: Found) -> _Kept:
    audio, probe = found
    return probe if isinstance(probe, Probe) and audio == Audio(probe.path) else found


def _whole(kept: _Kept) -> Found:
    return Found(Audio(kept.path), kept) if isinstance(kept, Probe) else kept


class LocatedRow(NamedTuple):
    """A row, with its audio."""

    row: Row
    audio: Audio | None
    probe: Probe | AudioFault | None
    source: int  # the place of its manifest or folder among those of the set


class LocatedSet:
    """The rows of one set with their audio, for any number of passes. Its memory grows only with the audio files.

    Args:
        sources: The manifests and folders of the set.
        root: The setting corpus.root.
        store: The folder in the cache for what is found out about audio.
    """

    def __init__(self, sources: Sequence[Source], root: str | None, store: Path) -> None:
        self.sources = sources
        self.store = store
        self.warnings: list[str] = []
        self.linked_folders: list[str] = []
        self._found = [self._locate(source, root) for source in sources]

    def __iter__(self) -> Iterator[LocatedRow]:
        for number, (source, found) in enumerate(zip(self.sources, self._found, strict=True)):
            for row in source.rows:
                if row.probe:
                    yield LocatedRow(row, Audio(row.probe.path), row.probe, number)
                else:
                    yield LocatedRow(row, *_whole(found.get(_written(row), Found())), number)

    def found(self) -> Iterator[Found]:
        """Yield each recording that is not in a shard."""
        for found in self._found:
            yield from map(_whole, found.values())

    def revise(self, change: Callable[[Found], Found]) -> None:
        """Replace what was found of each recording."""
        for found in self._found:
            for written, each in found.items():
                found[written] = _compact(change(_whole(each)))

    @cached_property
    def recording_names(self) -> naming.RecordingNames:
        return naming.RecordingNames((each.row, each.audio) for each in self)

    def unreadable_before(self, reasons: Mapping[str, str]) -> set[Audio]:
        """Return the audio whose fault is among the `reasons`, by id, for which a run has set these rows aside."""
        unreadable = set()
        for row, audio, *_ in self if reasons else ():
            reason = reasons.get(naming.utterance_id(row, self.recording_names.of(row, audio)), "")
            # A reason has the file's path before its fault. The folder is not compared, since a corpus may be moved.
            if audio and f"{os.path.basename(audio.name)}: " in reason:
                unreadable.add(audio)
        return unreadable

    def _locate(self, source: Source, root: str | None) -> dict[_Written, _Kept]:
        locator = Locator(source.folder, root)
        audio: dict[_Written, Audio | None] = {}
        for row in source.rows:
            if row.audio and not row.probe and _written(row) not in audio:
                audio[_written(row)] = (
                    Audio(row.audio, is_command=True) if row.is_command else _find(row.audio, locator)
                )
        probes = probe_all(self.store, source.path.absolute(), filter(None, audio.values()))
        self.warnings += source.warnings
        self.linked_folders += locator.linked_folders()
        count = locator.found_with_other_suffix
        if count:
            self.warnings.append(f"{count} audio files were found under another suffix than {source.path} gives")
        return {written: _compact(Found(each, probes[each])) for written, each in audio.items() if each}


def _written(row: Row) -> _Written:
    return (row.audio or "",) if row.is_command else row.audio or ""


def _find(written: str, locator: Locator) -> Audio | None:
    if in_archive := _IN_ARCHIVE.fullmatch(written):
        archive = locator.find(in_archive[1])
        # A name such as "call 10:30" may also be that of a file without its suffix.
        if archive and os.path.splitext(archive)[1] == os.path.splitext(in_archive[1])[1]:
            return Audio(f"{archive}:{in_archive[2]}", offset=int(in_archive[2]))
    path = locator.find(written)
    if path == written:
        return Audio(written)  # one string in memory, in place of two equal ones
    return Audio(path) if path else None
