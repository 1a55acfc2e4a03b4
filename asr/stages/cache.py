"""What runs share, stored under a hash of all that went into it."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from asr.errors import UserError
from asr.files import make_folder, read_json, write_json, write_text
from asr.progress import bar, note

FORMAT = 1


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.new, algorithm, usedforsecurity=False)).hexdigest()


def file_sha256(path: Path) -> str:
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

    def result(self) -> dict[str, Any]:
        """What the stage returned when it filled the folder."""
        if (record := self._record()) is None:
            raise UserError(f"the stage '{self.stage}' has not run on these inputs. Run with --stage {self.stage}.")
        return dict(record["result"])

    def fill(self, build: Callable[[Path], dict[str, Any]], keep: str = "") -> None:
        """Run `build` on the empty folder, unless that is done. A file named `keep` survives a failed try."""
        if self._record() is None:
            make_folder(self.folder, "cache_dir")
            with self._locked():
                if self._record() is None:
                    self._build(build, keep)
                    return
        note(f"reusing {self.folder}")

    def _build(self, build: Callable[[Path], dict[str, Any]], keep: str) -> None:
        for path in self.folder.iterdir():
            if path.name != keep:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        result = build(self.folder)
        files = [path for path in self.folder.rglob("*") if path.is_file()]
        sizes = {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files}
        write_json(
            self.folder / "done.json", {"format": FORMAT, "inputs": self.inputs, "sizes": sizes, "result": result}
        )
        note(f"wrote {self.folder}")

    def _record(self) -> dict[str, Any] | None:
        """done.json, if it and the files that it lists are whole."""
        try:
            record = read_json(self.folder / "done.json")
            whole = all((self.folder / name).stat().st_size == size for name, size in record["sizes"].items())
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


def content_digests(cache_dir: Path, root: Path, paths: Sequence[Path]) -> dict[str, str]:
    """Each file's SHA-256. A file is read again only when its size or its times have changed."""
    memo = cache_dir / "digests" / f"{fingerprint([FORMAT, str(root)])}.json"
    known: dict[str, list[Any]] = {}
    with contextlib.suppress(OSError, UserError):
        known = read_json(memo)
    current: dict[str, list[Any]] = {}
    with bar("checking files", len(paths), "file", delay=2) as progress:
        for path in paths:
            try:
                status = path.stat()
                stamp, entry = [status.st_size, status.st_mtime_ns, status.st_ctime_ns], known.get(str(path))
                current[str(path)] = entry if entry and entry[:3] == stamp else [*stamp, file_sha256(path)]
            except OSError as error:
                raise UserError(f"{path} cannot be read ({error.strerror}). Restore it.") from None
            progress.update()
    if current != known:
        make_folder(memo.parent, "cache_dir")
        write_text(memo, json.dumps(current))
    return {path: entry[3] for path, entry in current.items()}
