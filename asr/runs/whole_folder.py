"""Makes a run's folder in one step, so that a failure or a kill leaves no half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asr.errors import UserError
from asr.runs.claim import locked
from asr.runs.folder import RunFolder

_SCRATCH = ".unfinished"
_LOCK = ".lock"


def check_is_free(path: Path) -> None:
    """Raise `UserError` unless there is nothing at `path` but an empty folder, or what a killed try has left."""
    if not os.path.lexists(path) or (path.is_dir() and set(os.listdir(path)) <= {_SCRATCH, _LOCK}):
        return
    folder = RunFolder(path)
    if folder.info.is_file() and folder.is_imported():
        source = (folder.origin() or {}).get("source")
        raise UserError(f"{path} already holds {source}. Use it as it is, or name another folder.")
    raise UserError(f"{path} exists, and is no empty folder. Name another, so that nothing is overwritten.")


def check_room_for(size: int, path: Path) -> None:
    """Raise `OSError` unless the disk of the folder `path` has `size` bytes free."""
    free = shutil.disk_usage(path).free
    if free < size:
        raise OSError(
            f"the disk has no room for {path}, which needs {size / 1e6:,.0f} MB where {free / 1e6:,.0f} MB are free. "
            "Free some space, or name a folder on another disk."
        )


@contextmanager
def made_in_one_step(path: Path) -> Iterator[RunFolder]:
    """Yield a scratch run, whose files move to `path` once the block has succeeded.

    It lies inside `path`, which may be a link, a mount point or the working folder, and so cannot be replaced.
    """
    is_new = not path.exists()
    scratch = RunFolder(path / _SCRATCH)
    with locked(RunFolder(path), cure="Wait for it, or name another folder."):
        check_is_free(path)
        shutil.rmtree(scratch.path, ignore_errors=True)
        try:
            yield scratch
            for each in sorted(scratch.path.iterdir(), key=lambda each: each == scratch.config):  # which marks a run
                each.rename(path / each.name)
        except BaseException:
            if is_new:
                shutil.rmtree(path, ignore_errors=True)
            raise
        finally:
            shutil.rmtree(scratch.path, ignore_errors=True)
