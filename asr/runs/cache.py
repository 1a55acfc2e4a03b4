"""The cache that runs share. Each entry is stored under a hash of all that went into it."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from asr.errors import UserError
from asr.files import explaining_read_only_cache, unless_read_only
from asr.integrity import DamagedFile, Stamp, check_untouched, file_sha256, sampled_sha256, starts_with_zeros
from asr.progress import note, warn
from asr.runs.cache_digests import digests_of_stamped, file_states
from asr.runs.cache_record import FORMAT, Record

_KEY_VERSION = 1  # goes into every key, so raising it would orphan all that users have cached
_ITEMS_AT_A_TIME = 4096


def fingerprint(value: Any) -> str:
    """Return a short hash of plain data, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint_in_parts(items: Iterable[Any], container: type[list] | type[dict]) -> str:
    """Return `fingerprint(container(items))` without holding all items. Those of a dict must be sorted by key."""
    opening, closing = ("[", "]") if container is list else ("{", "}")
    digest = hashlib.sha256(opening.encode())
    remaining = iter(items)
    separator = ""
    while part := container(islice(remaining, _ITEMS_AT_A_TIME)):
        digest.update(f"{separator}{json.dumps(part, sort_keys=True)[1:-1]}".encode())
        separator = ", "
    digest.update(closing.encode())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Entry:
    """One stage's output for one set of inputs. It counts as filled only if its files fit its done.json.

    Attributes:
        cache_dir: The root of the cache.
        stage: The name of the stage, and of its folder in the cache.
        inputs: The stage's version, its settings, and the fingerprints of what it reads.
        sampled: The files that may be too large to be read whole before use, and whose reader checks what it reads.
        is_bulky: Whether the entry holds a corpus. Its files are then read again only when their times change.
    """

    cache_dir: Path
    stage: str
    inputs: dict[str, Any]
    sampled: tuple[str, ...] = field(default=(), kw_only=True)
    is_bulky: bool = field(default=False, kw_only=True)
    # Checking a corpus takes seconds, so a bulky entry keeps the result that `fill` has vouched for.
    _vouched_result: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def key(self) -> str:
        return fingerprint([_KEY_VERSION, self.inputs])

    @property
    def folder(self) -> Path:
        return self.cache_dir / self.stage / self.key

    def is_filled(self) -> bool:
        try:
            return self._verified_record() is not None
        except DamagedFile:
            return False

    def result(self) -> dict[str, Any]:
        """Return what the stage returned when it filled the folder. Raises `UserError` if it is not filled."""
        if self.is_bulky and self._vouched_result:
            return dict(self._vouched_result)
        try:
            record = self._verified_record()
        except DamagedFile as damage:
            raise UserError(f"{damage.finding}. Run with --stage {self.stage}, which makes it again.") from None
        if record is None:
            raise UserError(f"the stage '{self.stage}' has not run on these inputs. Run with --stage {self.stage}.")
        return dict(record.result)

    def fill(
        self,
        build: Callable[[Path], dict[str, Any]],
        keep: str = "",
        sources: Mapping[str, Stamp] | None = None,
        adopt: Callable[[Path], object] | None = None,
    ) -> None:
        """Run `build` on the empty folder, unless the entry is filled.

        Args:
            build: Writes the entry's files into a folder, and returns the entry's result.
            keep: The name of a file that survives a failed try.
            sources: The stamps that the files which `build` reads had before the key was computed from them.
            adopt: Gets the folder of an entry that has no checksums, before it is given them. It raises `DamagedFile`
                if the files are not fit for that.
        """
        try:
            if self._reuse(adopt):
                return
            damage = None
        except DamagedFile as error:
            damage = error.finding
        with explaining_read_only_cache(self.cache_dir, damage or f"{self.folder} has yet to be made"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                with contextlib.suppress(DamagedFile):
                    if self._reuse(adopt, is_locked=True):  # another run has filled it meanwhile
                        return
                self._clear(keep)
                if damage:
                    warn(f"{damage}, so its entry in the cache is made again")
                result = build(self.folder)
                check_untouched(sources or {})
                self._write_record(result)
        self._vouched_result.update(result)
        note(f"wrote {self.folder}")

    def discard(self) -> None:
        """Have the entry made again when its stage next runs, since a reader has found it damaged."""
        with unless_read_only():
            Record.remove(self.folder)

    def _verified_record(self) -> Record | None:
        """Return the entry's record, or None if it has none. Raises `DamagedFile` if the files do not fit it."""
        record = Record.read(self.folder)
        if record is None:
            return None
        record.verify(self.folder, self._checksums)
        if not record.checksums and not self.is_bulky:  # a corpus's files may start with anything
            for name in record.sizes.keys() - self.sampled:  # the reader of those knows which zeros are right
                if starts_with_zeros(self.folder / name):
                    raise DamagedFile(self.folder / name, "is damaged: it holds zeros in place of its content")
        return record

    def _checksums(self, stamps: dict[str, Stamp]) -> dict[str, str]:
        if not self.is_bulky:
            return _fresh_checksums(self.folder, self.sampled, stamps)
        root = self.folder.resolve()
        digests = digests_of_stamped(self.cache_dir, root, {f"{root}/{name}": stamp for name, stamp in stamps.items()})
        return dict(zip(stamps, digests.values(), strict=True))

    def _reuse(self, adopt: Callable[[Path], object] | None, is_locked: bool = False) -> bool:
        """Return whether the entry is filled, and give it checksums if it has none. Raises `DamagedFile`."""
        record = self._verified_record()
        if record is None:
            return False
        if record.format < FORMAT and os.access(self.folder, os.W_OK):
            with unless_read_only(), contextlib.nullcontext() if is_locked else self._locked():
                self._upgrade(record, adopt)
        self._vouched_result.update(record.result)
        note(f"reusing {self.folder}")
        return True

    def _upgrade(self, record: Record, adopt: Callable[[Path], object] | None) -> None:
        if Record.read(self.folder) != record:
            return  # another run has done it meanwhile
        if adopt:
            adopt(self.folder)
        self._write_record(record.result)

    def _write_record(self, result: dict[str, Any]) -> None:
        Record.of(self.folder, self.inputs, result, self._checksums).write(self.folder)

    def _clear(self, keep: str) -> None:
        Record.remove(self.folder)  # first, so that the entry never counts as filled while it is half made
        for path in self.folder.iterdir():
            if path.name == keep:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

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
    try:
        record = Record.read(folder)
        if record is None:
            return None
        record.verify(folder, partial(_fresh_checksums, folder, ()))
    except DamagedFile:
        return None
    return folder


def _fresh_checksums(folder: Path, sampled: Collection[str], stamps: dict[str, Stamp]) -> dict[str, str]:
    """Read the files of an entry for their checksums, which also finds damage that has left their stamps alone."""
    root = folder.absolute()
    return {name: _checksum(root / name, stamp, name in sampled) for name, stamp in stamps.items()}


@lru_cache(maxsize=256)
def _checksum(path: Path, stamp: Stamp, is_sampled: bool) -> str:
    """Read a file once in each process, however often its entry is used, unless its `stamp` changes."""
    return sampled_sha256(path) if is_sampled else file_sha256(path)


def content_digests(cache_dir: Path, corpus: Path | str, paths: Sequence[Path]) -> dict[str, str]:
    """Return the SHA-256 of each file. A file is read again only when its size or its times have changed."""
    return {file: state.digest for file, state in file_states(cache_dir, corpus, paths).items()}


def content_digest(cache_dir: Path, path: Path) -> str:
    """Return the SHA-256 of one file, which is read again only when its size or its times have changed."""
    return content_digests(cache_dir, path, [path])[str(path)]
