"""Files that asr makes in the cache from a user's file, such as audio that is embedded in it or described by it."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from asr.corpora.probe_store import short_hash
from asr.corpora.store_lock import store_lock
from asr.files import atomic, check_format, explaining_read_only_cache
from asr.integrity import Stamp, file_sha256
from asr.memos import read_shared_memo, write_shared_memo

FORMAT = 1


class MadeFiles:
    """The files that were made from one of the user's files. Each is made again if it, or an input of it, changes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = folder / "index.json"
        stored = read_shared_memo(self._index)
        check_format(self._index, stored.get("format", FORMAT), FORMAT)
        self._files: dict[str, list[Any]] = stored.get("files", {})  # the inputs' stamps, its own, and its SHA-256
        self._has_changed = False

    def has(self, name: str, inputs: list[int]) -> bool:
        """Tell whether a file was made from inputs with these stamps, and is still whole."""
        stored_inputs, stamp, digest = self._files.get(name, (None, None, None))
        if stored_inputs != inputs:
            return False
        try:
            now = list(Stamp.of(self.folder / name))
        except FileNotFoundError:
            return False
        if now != stamp:
            if file_sha256(self.folder / name) != digest:
                return False
            self._remember(name, inputs, digest)
        return True

    def write(self, name: str, inputs: list[int], content: Iterable[bytes]) -> None:
        """Store a file that was made from inputs with these stamps. `content` holds its bytes in parts."""
        digest = hashlib.sha256()
        with atomic(self.folder / name) as scratch, scratch.open("wb") as file:
            for part in content:
                file.write(part)
                digest.update(part)
        self._remember(name, inputs, digest.hexdigest())

    def store_index(self) -> None:
        """Record what has been made."""
        if self._has_changed:
            write_shared_memo(self._index, {"format": FORMAT, "files": self._files})

    def _remember(self, name: str, inputs: list[int], digest: str) -> None:
        self._files[name] = [inputs, list(Stamp.of(self.folder / name)), digest]
        self._has_changed = True


@contextmanager
def made_from(origin: Path, store: Path) -> Iterator[MadeFiles]:
    """Yield the files that were made from a manifest or a Parquet file. Other ranks and runs wait, and find it done."""
    folder = store.resolve() / "made" / short_hash(str(origin.resolve()))
    with store_lock(folder, folder), ExitStack() as stack:
        stack.enter_context(explaining_read_only_cache(store.parent, f"{origin} has to be unpacked into {folder}"))
        made = MadeFiles(folder)
        stack.callback(made.store_index)  # after an interruption too, so that the work is not lost
        yield made
