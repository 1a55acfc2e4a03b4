"""The SHA-256 of users' files and of downloaded corpora. A file is read again only when its stamp has changed."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from asr.data.file_states import FileStates
from asr.errors import UserError
from asr.integrity import FileState, Stamp, file_sha256
from asr.memo_parts import memo_parts
from asr.memos import personal_folder, read_shared_memo, write_shared_memo
from asr.processes import map_files
from asr.progress import bar, warn

_KEY_VERSION = 1  # goes into the name of each memo
_MANY_FILES = 1000  # hashing this many on every call is slow enough to be worth a message


def file_states(cache_dir: Path, place: Path | str, paths: Sequence[Path | str]) -> FileStates:
    """Return the stamp and the SHA-256 of each file. `place` names the group of files, such as a corpus."""
    states = FileStates(map(str, paths))
    with bar("checking files", len(states), "file", delay=2) as progress:
        for memo, files in memo_parts(_memo(cache_dir, place), states.keys(), str).items():
            with _explaining_unreadable(place):
                stamps = {file: Stamp.of(file) for file in files}
            for file, digest in _digests(memo, place, stamps).items():
                states[file] = FileState(stamps[file], digest)
            progress.update(len(files))
    return states


def digests_of_stamped(cache_dir: Path, place: Path | str, stamps: Mapping[str, Stamp]) -> dict[str, str]:
    """Return the SHA-256 of each file, given the stamp that it has now."""
    return _digests(_memo(cache_dir, place), place, stamps)


def _memo(cache_dir: Path, place: Path | str) -> Path:
    key = hashlib.sha256(json.dumps([_KEY_VERSION, str(place)]).encode()).hexdigest()[:16]
    return cache_dir / "digests" / f"{key}.json"


def _digests(memo: Path, place: Path | str, stamps: Mapping[str, Stamp]) -> dict[str, str]:
    known = read_shared_memo(memo)  # for each file: its size, its two times and its digest
    changed = [file for file, stamp in stamps.items() if not _is_known(known.get(file), stamp)]
    if changed:
        with _explaining_unreadable(place):
            digests = map_files("hashing files", file_sha256, changed)
        known |= {file: [*stamps[file], digest] for file, digest in zip(changed, digests, strict=True)}
        if not write_shared_memo(memo, known) and len(changed) >= _MANY_FILES:
            warn(
                f"neither {memo.parent} nor {personal_folder()} can be written to, so every run will hash these "
                f"{len(changed)} files again. Set XDG_CACHE_HOME to a folder of your own."
            )
    return {file: known[file][-1] for file in stamps}


def _is_known(remembered: object, stamp: Stamp) -> bool:
    return isinstance(remembered, list) and tuple(remembered[:-1]) == stamp


@contextmanager
def _explaining_unreadable(place: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{error.filename or place} cannot be read ({error.strerror}). Restore it.") from None
