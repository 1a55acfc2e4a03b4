"""A cache of what each audio file was found to hold (its probe), so that an unchanged file is checked only once."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import soundfile

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe, probe_archived, probe_command, probe_file, understated_length
from asr.audio.sndfile import TOLERANCE_SECONDS, SequentialFile, count_samples
from asr.corpora.store_lock import store_lock
from asr.files import check_format, explaining_read_only_cache
from asr.integrity import Stamp, file_sha256
from asr.memo_parts import memo_parts
from asr.memos import read_shared_memo, write_shared_memo
from asr.processes import map_files
from asr.progress import bar

FORMAT = 3
_KEY_VERSION = 1  # goes into the names of the files
_WORDS_OF_COMMAND = re.compile(r"""(?<=")[^"]+(?=")|(?<=')[^']+(?=')|[^\s"'|<>=]+""")

_Finding = tuple[Probe | AudioFault, list[Any] | None]  # with the stamp and the SHA-256 of any decoded copy


class Audio(NamedTuple):
    """Where the audio of a recording comes from."""

    name: str  # a file's full path, or a shell command, or an archive's full path with a colon and `offset`
    is_command: bool = False
    offset: int | None = None  # the byte of a Kaldi archive at which the recording begins

    @property
    def file(self) -> str:
        """The path of the file or of the archive."""
        return self.name if self.offset is None else self.name.rpartition(":")[0]

    def files(self) -> list[str]:
        """List the files that the audio comes from. For a command, these are the ones that it names."""
        if self.is_command:
            return [word for word in _WORDS_OF_COMMAND.findall(self.name) if os.path.isfile(word)]
        return [self.file]


def audio_store(cache_dir: Path) -> Path:
    """Return the folder in the cache that holds the probes and the decoded copies."""
    return cache_dir.expanduser().resolve() / "audio"


def short_hash(value: object) -> str:
    """Hash a value that JSON can express, for use in the name of a file."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


class _Index:
    """The stored probes of one manifest or folder.

    Attributes:
        probes: For the name of each audio: its stamp, and then the fields of its probe.
        copies: For the path of each decoded copy: its stamp, and then its SHA-256.
        has_changed: Whether there is something new to store.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        stored = read_shared_memo(path)
        if "format" in stored:
            check_format(path, stored["format"], FORMAT)
        else:  # version 1 holds only the probes
            stored = {"probes": stored}
        self.probes: dict[str, list[Any]] = stored.get("probes", {})
        self.copies: dict[str, list[Any]] = stored.get("copies", {})
        self.has_changed = False

    def find(self, audio: Audio, stamp: list[Any]) -> Probe | None:
        """Return the stored probe, if the audio is unchanged and any decoded copy of it is whole."""
        stored_stamp, *fields = self.probes.get(audio.name, [None])
        if stored_stamp != stamp:
            return None
        probe = Probe(*fields)
        if len(fields) < len(Probe._fields):  # before version 3, a WAV file's header was believed
            if not os.path.isfile(probe.path) or understated_length(probe.path) is not None:
                return None
            self.add(audio, stamp, probe, None)
        if probe.path == audio.name:
            return probe._replace(path=audio.name)  # one string in memory, in place of two equal ones
        return probe if self._is_whole(probe.path) else None

    def add(self, audio: Audio, stamp: list[Any], probe: Probe, state_of_copy: list[Any] | None) -> None:
        self.probes[audio.name] = [stamp, *probe]
        if state_of_copy:
            self.copies[probe.path] = state_of_copy
        self.has_changed = True

    def store(self, names: Collection[str]) -> None:
        """Write the probes of the audio with these names. Those of any other audio are dropped."""
        probes = {name: self.probes[name] for name in names}
        paths = {Probe(*fields).path for _, *fields in probes.values()}
        copies = {path: state for path, state in self.copies.items() if path in paths}
        write_shared_memo(self._path, {"format": FORMAT, "probes": probes, "copies": copies})

    def _is_whole(self, copy: str) -> bool:
        stored = self.copies.get(copy)
        try:
            if stored and tuple(stored[:-1]) == Stamp.of(copy):
                return True
            state = _state_of(copy)
        except FileNotFoundError:
            return False
        is_whole = state[-1] == stored[-1] if stored else _decodes_to_its_end(copy)
        if is_whole:
            self.copies[copy] = state
            self.has_changed = True
        return is_whole


def probe_all(store: Path, source: Path, audio: Iterable[Audio]) -> dict[Audio, Probe | AudioFault]:
    """Probe the audio that the manifest or folder `source` names, reusing the probes of files that have not changed.

    Unusable audio maps to its fault. Faults are not stored, so such audio is tried again on the next call. A store
    that is read-only serves as long as no audio has to be decoded into it.
    """
    parts = memo_parts(_index_path(store, source), dict.fromkeys(audio), attrgetter("name"))
    probes: dict[Audio, Probe | AudioFault] = {}
    for path, part in bar("checking audio", len(parts), "part", iterable=parts.items(), delay=2):
        probes |= _probe_part(store, source, path, part)
    return probes


def _probe_part(store: Path, source: Path, path: Path, audio: Iterable[Audio]) -> dict[Audio, Probe | AudioFault]:
    stamps = {each: _stamp(each) for each in audio}
    with store_lock(path, store):
        index = _Index(path)
        probes: dict[Audio, Probe | AudioFault] = {
            each: probe for each, stamp in stamps.items() if (probe := index.find(each, stamp))
        }
        new = [each for each in stamps if each not in probes]
        for each, (found, state_of_copy) in zip(new, _probe_each(store, source, new), strict=True):
            probes[each] = found
            if isinstance(found, Probe):
                index.add(each, stamps[each], found, state_of_copy)
        if index.has_changed:
            index.store([each.name for each, probe in probes.items() if isinstance(probe, Probe)])
    return probes


def _index_path(store: Path, source: Path) -> Path:
    """Return the file for the probes of `source`. One of version 1 is named after the path as it was typed."""
    as_typed, usual = (store / f"{short_hash([_KEY_VERSION, str(path)])}.json" for path in (source, source.resolve()))
    return as_typed if os.path.exists(as_typed) else usual


def _state_of(copy: str) -> list[Any]:
    return [*Stamp.of(copy), file_sha256(copy)]


def _decodes_to_its_end(copy: str) -> bool:
    """Check a decoded copy that has no stored checksum. Most are FLAC, which has checksums of its own."""
    try:
        with SequentialFile(copy) as file:
            return count_samples(file) >= file.frames - TOLERANCE_SECONDS * file.samplerate
    except soundfile.LibsndfileError:
        return False


def _stamp(audio: Audio) -> list[Any]:
    """Return values that change when the audio does. For a command, they cover its folder and the files it names."""
    stamp: list[Any] = []
    if audio.is_command:
        stamp.append(os.getcwd())
    for file in audio.files():
        with contextlib.suppress(OSError):
            stamp += Stamp.of(file)
    return stamp


def _probe_each(store: Path, source: Path, audio: list[Audio]) -> list[_Finding]:
    if not audio:
        return []
    # libsndfile's MP3 decoder reports damage on standard error, without the file's name.
    has_mp3 = any(each.name.lower().endswith(".mp3") for each in audio)
    with explaining_read_only_cache(store.parent, f"audio of {source} has to be decoded into {store}"):
        return map_files("reading headers", partial(_probe, store), audio, is_noisy=has_mp3)


def _probe(store: Path, audio: Audio) -> _Finding:
    """Probe one recording. A fault is returned, so that the others are still probed and all faults can be listed."""
    working_folder = [os.getcwd()] if audio.is_command else []  # the same command gives other audio elsewhere
    copy = store / "decoded" / short_hash([_KEY_VERSION, audio.name, working_folder])
    try:
        if audio.is_command:
            probe = probe_command(audio.name, copy)
        elif audio.offset is not None:
            probe = probe_archived(audio.file, audio.offset, copy)
        else:
            probe = probe_file(audio.name, copy)
    except AudioFault as fault:
        return fault.with_traceback(None), None
    return probe, None if probe.path == audio.name else _state_of(probe.path)
