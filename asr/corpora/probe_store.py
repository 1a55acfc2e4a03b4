"""Probes of a corpus's audio, kept on disk so that each file is opened once, however often the corpus is read."""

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

from asr.audio.probe import Probe, probe_command, probe_file
from asr.errors import UserError
from asr.files import make_folder, read_json, write_text
from asr.processes import map_files

FORMAT = 1


class Audio(NamedTuple):
    name: str  # a file's full path, or a shell command
    is_command: bool = False


def audio_store(cache_dir: Path) -> Path:
    return cache_dir.expanduser().resolve() / "audio"


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def probe_all(store: Path, source: Path, audio: Iterable[Audio]) -> dict[Audio, Probe | str]:
    """`source` is the manifest or folder that names the audio. Faults are not remembered."""
    make_folder(store, "cache_dir")
    memo, stamps = store / f"{short_hash([FORMAT, str(source)])}.json", {each: _stamp(each) for each in audio}
    with FileLock(memo.with_suffix(".lock")):  # other ranks and runs wait, and then find the work done
        known: dict[str, list[Any]] = {}
        with contextlib.suppress(OSError, UserError):
            known = read_json(memo)
        found: dict[Audio, Probe | str] = {}
        for each, stamp in stamps.items():
            earlier, *fields = known.get(each.name, [None])
            if earlier == stamp and (fields[0] == each.name or os.path.exists(fields[0])):
                found[each] = Probe(*fields)
        if new := [(each, stamp) for each, stamp in stamps.items() if each not in found]:
            probes = map_files("reading headers", partial(_probe, store), new)
            found |= {each: probe for (each, _), probe in zip(new, probes, strict=True)}
            good = {each.name: [stamps[each], *probe] for each, probe in found.items() if isinstance(probe, Probe)}
            write_text(memo, json.dumps(good))
    return found


def _stamp(audio: Audio) -> list[Any]:
    """What changes when the audio does: for a command, the folder that it runs in and the files that it names."""
    stamp: list[Any] = [os.getcwd()] if audio.is_command else []
    words = re.findall(r"""(?<=")[^"]+(?=")|(?<=')[^']+(?=')|[^\s"'|<>=]+""", audio.name) if stamp else [audio.name]
    for word in words:
        with contextlib.suppress(OSError):
            if not audio.is_command or os.path.isfile(word):
                status = os.stat(word)
                stamp += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return stamp


def _probe(store: Path, job: tuple[Audio, list[Any]]) -> Probe | str:
    audio, stamp = job
    copy = store / "decoded" / short_hash([FORMAT, audio.name, stamp[: audio.is_command]])
    return (probe_command if audio.is_command else probe_file)(audio.name, copy)
