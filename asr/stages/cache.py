"""What runs share, stored under a hash of all that went into it."""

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


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path | str, algorithm: str) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(2**16):
            digest.update(chunk)
    return digest.hexdigest()


def file_sha256(path: Path | str) -> str:
    return file_digest(path, "sha256")


@dataclass(frozen=True)
class Entry:
    """One stage's output for one set of inputs. It counts only once done.json is there."""

    cache_dir: Path
    stage: str
    inputs: dict[str, Any]  # the stage's version, its settings, and fingerprints of what it reads

    @property
    def key(self) -> str:
        return fingerprint([FORMAT, self.inputs])

    @property
    def folder(self) -> Path:
        return self.cache_dir / self.stage / self.key

    def is_filled(self) -> bool:
        return self._record() is not None

    def result(self) -> dict[str, Any]:
        """What the stage returned when it filled the folder."""
        if (record := self._record()) is None:
            raise UserError(f"the stage '{self.stage}' has not run on these inputs. Run with --stage {self.stage}.")
        return dict(record["result"])

    def fill(self, build: Callable[[Path], dict[str, Any]], keep: str = "") -> None:
        """Run `build` on the empty folder, unless that is done. A file named `keep` survives a failed try."""
        if not self.is_filled():
            make_folder(self.folder, "cache_dir")
            with self._locked():
                if not self.is_filled():
                    self._build(build, keep)
                    return
        note(f"reusing {self.folder}")

    def _build(self, build: Callable[[Path], dict[str, Any]], keep: str) -> None:
        for path in self.folder.iterdir():
            if path.name != keep:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        result = build(self.folder)
        files = [os.path.join(parent, name) for parent, _, names in os.walk(self.folder) for name in names]
        sizes = {file.removeprefix(f"{self.folder}{os.sep}"): os.path.getsize(file) for file in files}
        write_json(
            self.folder / "done.json", {"format": FORMAT, "inputs": self.inputs, "sizes": sizes, "result": result}
        )
        note(f"wrote {self.folder}")

    def _record(self) -> dict[str, Any] | None:
        """done.json, if it and the files that it lists are whole."""
        try:
            record, folder = read_json(self.folder / "done.json"), str(self.folder)
            whole = all(os.path.getsize(f"{folder}/{name}") == size for name, size in record["sizes"].items())
        except (FileNotFoundError, NotADirectoryError, UserError):
            return None
        return dict(record) if whole else None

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


def content_digests(cache_dir: Path, corpus: Path | str, paths: Sequence[Path]) -> dict[str, str]:
    """Each file's SHA-256. A file is read again only when its size or its times have changed."""
    memo = cache_dir / "digests" / f"{fingerprint([FORMAT, str(corpus)])}.json"
    known: dict[str, list[Any]] = {}
    with contextlib.suppress(OSError, UserError):
        known = read_json(memo)
    files, changed = [str(path) for path in paths], {}
    try:
        for file in bar("checking files", len(files), "file", iterable=files, delay=2):
            status = os.stat(file)
            if (stamp := [status.st_size, status.st_mtime_ns, status.st_ctime_ns]) != known.get(file, [])[:3]:
                changed[file] = stamp
        digests = map_files("hashing files", file_sha256, list(changed))
    except OSError as error:
        raise UserError(f"{error.filename or corpus} cannot be read ({error.strerror}). Restore it.") from None
    if changed:
        known |= {file: [*stamp, digest] for (file, stamp), digest in zip(changed.items(), digests, strict=True)}
        make_folder(memo.parent, "cache_dir")
        write_text(memo, json.dumps(known))
    return {file: known[file][3] for file in files}
