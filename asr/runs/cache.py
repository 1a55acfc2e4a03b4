"""The cache that runs share. Each entry is stored under a hash of all that went into it."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from asr.errors import UserError
from asr.files import make_folder, read_json, write_json, write_text
from asr.processes import map_files
from asr.progress import bar, note

FORMAT = 1
_RECORD = "done.json"


def fingerprint(value: Any) -> str:
    """Return a short hash of plain data, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path | str, algorithm: str) -> str:
    """Return the hexadecimal checksum of a file's content."""
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def file_sha256(path: Path | str) -> str:
    return file_digest(path, "sha256")


@dataclass(frozen=True)
class Entry:
    """One stage's output for one set of inputs. It counts as filled only once its done.json is there.

    Attributes:
        cache_dir: The root of the cache.
        stage: The name of the stage, and of its folder in the cache.
        inputs: The stage's version, its settings, and the fingerprints of what it reads.
    """

    cache_dir: Path
    stage: str
    inputs: dict[str, Any]

    @property
    def key(self) -> str:
        return fingerprint([FORMAT, self.inputs])

    @property
    def folder(self) -> Path:
        return self.cache_dir / self.stage / self.key

    def is_filled(self) -> bool:
        return _read_record(self.folder) is not None

    def result(self) -> dict[str, Any]:
        """Return what the stage returned when it filled the folder. Raises `UserError` if it has not yet."""
        record = _read_record(self.folder)
        if record is None:
            raise UserError(f"the stage '{self.stage}' has not run on these inputs. Run with --stage {self.stage}.")
        return dict(record["result"])

    def fill(self, build: Callable[[Path], dict[str, Any]], keep: str = "") -> None:
        """Run `build` on the empty folder, unless the entry is filled. A file named `keep` survives a failed try."""
        if not self.is_filled():
            make_folder(self.folder, "cache_dir")
            with self._locked():
                if not self.is_filled():
                    self._build(build, keep)
                    return
        note(f"reusing {self.folder}")

    def _build(self, build: Callable[[Path], dict[str, Any]], keep: str) -> None:
        for path in self.folder.iterdir():
            if path.name == keep:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        result = build(self.folder)
        files = [os.path.join(parent, name) for parent, _, names in os.walk(self.folder) for name in names]
        sizes = {file.removeprefix(f"{self.folder}{os.sep}"): os.path.getsize(file) for file in files}
        write_json(self.folder / _RECORD, {"format": FORMAT, "inputs": self.inputs, "sizes": sizes, "result": result})
        note(f"wrote {self.folder}")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.folder.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            note(f"waiting for another run, which is filling {self.folder}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


def find_entry(cache_dir: Path, stage: str, key: str) -> Path | None:
    """Return the folder of the entry with this key, or None if it is not filled."""
    folder = cache_dir / stage / key
    return folder if _read_record(folder) else None


def _read_record(folder: Path) -> dict[str, Any] | None:
    """Read an entry's done.json. Return None if it, or any file that it lists, is missing or cut short."""
    try:
        record = read_json(folder / _RECORD)
        whole = all(os.path.getsize(f"{folder}/{name}") == size for name, size in record["sizes"].items())
    except (FileNotFoundError, NotADirectoryError, UserError):
        return None
    return dict(record) if whole else None


def content_digests(cache_dir: Path, corpus: Path | str, paths: Sequence[Path]) -> dict[str, str]:
    """Return the SHA-256 of each file. A file is read again only when its size or its times have changed."""
    memo = cache_dir / "digests" / f"{fingerprint([FORMAT, str(corpus)])}.json"
    known: dict[str, list[Any]] = {}  # for each file: its size, its two times and its digest
    with contextlib.suppress(OSError, UserError):
        known = read_json(memo)
    files = [str(path) for path in paths]
    changed = {}
    try:
        for file in bar("checking files", len(files), "file", iterable=files, delay=2):
            status = os.stat(file)
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            if stamp != known.get(file, [])[:3]:
                changed[file] = stamp
        digests = map_files("hashing files", file_sha256, list(changed))
    except OSError as error:
        raise UserError(f"{error.filename or corpus} cannot be read ({error.strerror}). Restore it.") from None
    if changed:
        known |= {file: [*stamp, digest] for (file, stamp), digest in zip(changed.items(), digests, strict=True)}
        make_folder(memo.parent, "cache_dir")
        write_text(memo, json.dumps(known))
    return {file: known[file][3] for file in files}


def content_digest(cache_dir: Path, path: Path) -> str:
    """Return the SHA-256 of one file, which is read again only when its size or its times have changed."""
    return content_digests(cache_dir, path, [path])[str(path)]
