"""A cache of what each audio file was found to hold (its probe), so that an unchanged file is checked only once."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from asr.audio.faults import AudioFault
from asr.audio.probe import Probe, probe_command, probe_file
from asr.errors import UserError
from asr.files import make_folder, read_json, write_text
from asr.processes import map_files

FORMAT = 1
_WORDS_OF_COMMAND = re.compile(r"""(?<=")[^"]+(?=")|(?<=')[^']+(?=')|[^\s"'|<>=]+""")


class Audio(NamedTuple):
    """Where the audio of a recording comes from."""

    name: str  # a file's full path, or a shell command
    is_command: bool = False


def audio_store(cache_dir: Path) -> Path:
    """Return the folder in the cache that holds the probes and the decoded copies."""
    return cache_dir.expanduser().resolve() / "audio"


def short_hash(value: object) -> str:
    """Hash a value that JSON can express, for use in the name of a file."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def probe_all(store: Path, source: Path, audio: Iterable[Audio]) -> dict[Audio, Probe | AudioFault]:
    """Probe the audio that the manifest or folder `source` names, reusing the probes of files that have not changed.

    Unusable audio maps to its fault. Faults are not stored, so such audio is tried again on the next call.
    """
    make_folder(store, "cache_dir")
    index = store / f"{short_hash([FORMAT, str(source)])}.json"
    stamps = {each: _stamp(each) for each in audio}
    with FileLock(index.with_suffix(".lock")):  # other ranks and runs wait, and then find the work done
        probes = _stored_probes(index, stamps)
        new = [each for each in stamps if each not in probes]
        if new:
            # libsndfile's MP3 decoder reports damage on standard error, without the file's name.
            has_mp3 = any(each.name.lower().endswith(".mp3") for each in new)
            found = map_files("reading headers", partial(_probe, store), new, is_noisy=has_mp3)
            probes.update(zip(new, found, strict=True))
            usable = {each.name: [stamps[each], *probe] for each, probe in probes.items() if isinstance(probe, Probe)}
            write_text(index, json.dumps(usable))
    return probes


def _stored_probes(index: Path, stamps: dict[Audio, list[Any]]) -> dict[Audio, Probe | AudioFault]:
    """Return the stored probes whose audio is unchanged and whose decoded copy, if they have one, still exists."""
    stored: dict[str, list[Any]] = {}
    with contextlib.suppress(OSError, UserError):
        stored = read_json(index)
    probes: dict[Audio, Probe | AudioFault] = {}
    for audio, stamp in stamps.items():
        stored_stamp, *fields = stored.get(audio.name, [None])
        if stored_stamp == stamp:
            probe = Probe(*fields)
            if probe.path == audio.name or os.path.exists(probe.path):
                probes[audio] = probe
    return probes


def _stamp(audio: Audio) -> list[Any]:
    """Return values that change when the audio does. For a command, they cover its folder and the files it names."""
    stamp: list[Any] = []
    files = [audio.name]
    if audio.is_command:
        stamp.append(os.getcwd())
        files = [word for word in _WORDS_OF_COMMAND.findall(audio.name) if os.path.isfile(word)]
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            stamp += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return stamp


def _probe(store: Path, audio: Audio) -> Probe | AudioFault:
    """Probe one recording. A fault is returned, so that the others are still probed and all faults can be listed."""
    working_folder = [os.getcwd()] if audio.is_command else []  # the same command gives other audio elsewhere
    copy = store / "decoded" / short_hash([FORMAT, audio.name, working_folder])
    try:
        return probe_command(audio.name, copy) if audio.is_command else probe_file(audio.name, copy)
    except AudioFault as fault:
        return fault.with_traceback(None)
