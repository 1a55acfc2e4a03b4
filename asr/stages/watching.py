"""Tells whether a large corpus has changed since its last full check, without visiting every recording.

docs/cache.md says what this notices. A corpus of up to `LARGE` utterances is always checked in full.
"""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from asr.corpora.probe_store import audio_store
from asr.corpora.sources.rows import has_audio_suffix
from asr.data.corpus import Corpus
from asr.data.utterance import SETS
from asr.integrity import Stamp
from asr.memos import read_shared_memo, write_shared_memo
from asr.runs.cache import fingerprint

LARGE = 2000
SAMPLED_RECORDINGS = 1000
_FORMAT = 1  # of the memos, in whose names it stands
_FOLDERS_OF_CACHE = ("download", "prepare", "features", "lang", "graph", "audio", "digests", "kernels")
# These keys of `corpus` say how its utterances are used, and have no bearing on which there are.
_KEYS_OF_USE = ("check_all", "weights", "shards_at_once")


class Watch(NamedTuple):
    """The files and folders to look at, and a hash of the stamps that they had at the full check."""

    paths: list[str]
    stamps: str


def reading_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return those values of the `corpus` section on which the prepared sets depend."""
    reading = {key: value for key, value in values.items() if key not in _KEYS_OF_USE}
    return reading | {"is_mixed": True} if values.get("weights") else reading


def memo_path(cache_dir: Path, corpus: Corpus, values: dict[str, Any], *purpose: object) -> Path:
    """Return the file that keeps some finding about a corpus. `values` are those of its section."""
    places = [os.getcwd(), os.path.expanduser("~"), *map(corpus.usual_spelling, SETS)]
    key = fingerprint([_FORMAT, corpus.version, reading_settings(values), places, purpose])
    return cache_dir / "digests" / f"checked-{key}.json"


def watch_over(files: Iterable[str], consulted: Iterable[str], cache_dir: Path, began_ns: int) -> Watch | None:
    """Choose what to look at: every folder, every file that is no recording, and a sample of the recordings.

    Returns None if any of that has changed since `began_ns`, when the full check began.
    """
    store = str(audio_store(cache_dir))
    copies = tuple(os.path.join(store, name, "") for name in ("decoded", "made"))
    own_folders = {str(cache_dir.resolve() / name) for name in _FOLDERS_OF_CACHE}
    paths: dict[str, None] = {}
    recordings = []
    for group, may_hold_folders in (files, False), (consulted, True):
        for path in group:
            if path.startswith(copies):
                recordings.append(path)
            elif has_audio_suffix(path):
                recordings.append(path)
                paths[os.path.dirname(path)] = None
            else:
                paths[path] = None
                if may_hold_folders:
                    paths |= dict.fromkeys(_folders_under(path, own_folders))
    paths |= dict.fromkeys(recordings[:: math.ceil(len(recordings) / SAMPLED_RECORDINGS) or 1])
    stamps = list(map(_stamp, paths))
    for path, stamp in zip(paths, stamps, strict=True):
        if stamp and stamp.changed_ns >= began_ns and not path.startswith(os.path.join(store, "")):
            return None
    return Watch(list(paths), _hash(stamps))


def _folders_under(folder: str, to_skip: set[str]) -> Iterator[str]:
    """Yield the folders under a path, except those whose real paths are in `to_skip`, to which each is added."""
    for parent, names, _ in os.walk(folder, followlinks=True):
        for name in list(names):
            real_path = os.path.realpath(os.path.join(parent, name))
            if real_path in to_skip:
                names.remove(name)
            else:
                to_skip.add(real_path)
                yield os.path.join(parent, name)


def _stamp(path: str) -> Stamp | None:
    try:
        return Stamp.of(path)
    except OSError:
        return None


def _hash(stamps: Iterable[Stamp | None]) -> str:
    digest = hashlib.sha256()
    for stamp in stamps:
        digest.update(repr(stamp).encode())
    return digest.hexdigest()


def remember(memo: Path, watch: Watch, finding: dict[str, Any]) -> None:
    """Store what a full check has found, for as long as all that is watched stays as it is."""
    write_shared_memo(memo, {"watch": watch, "finding": finding, "checksum": fingerprint(finding)})


def recall(memo: Path) -> dict[str, Any] | None:
    """Return what `remember` has stored, unless it is damaged or something that is watched has changed."""
    stored = read_shared_memo(memo)
    if "watch" not in stored or stored.get("checksum") != fingerprint(stored.get("finding")):
        return None
    watch = Watch(*stored["watch"])
    return dict(stored["finding"]) if _hash(map(_stamp, watch.paths)) == watch.stamps else None


def forget(memo: Path) -> None:
    """Have the next start check the corpus in full."""
    if read_shared_memo(memo):
        write_shared_memo(memo, {})
