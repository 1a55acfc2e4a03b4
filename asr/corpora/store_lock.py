"""Lets one process at a time fill a part of the cache's store of audio. Other ranks and runs wait, and find it done."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from asr.files import unless_read_only


@contextmanager
def store_lock(path: Path, folder: Path) -> Iterator[None]:
    """Make `folder`, and hold the lock of the file or folder at `path`. A read-only cache needs neither."""
    with ExitStack() as stack:
        with unless_read_only():
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield
