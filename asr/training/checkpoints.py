"""Writes checkpoints atomically, with a format version, and loads them without running any code."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from asr.errors import UserError, explaining_full_disk
from asr.files import atomic, check_format
from asr.progress import warn

BEST = "best.pt"


class DamagedCheckpoint(UserError):
    """A checkpoint's bytes cannot be read as a checkpoint."""


def save(path: Path, state: dict[str, Any], version: int) -> None:
    """Write `state` to `path`, with its format's version. An older file there stays until the new one is whole."""
    with explaining_full_disk(path), atomic(path) as scratch, scratch.open("wb") as file:
        torch.save({**state, "format": version}, file)


def load(path: Path, newest_version: int | None = None, mapped: bool = False) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, as it was stored. A format above `newest_version` is refused.

    With `mapped`, a tensor is read from the file only once it is used.
    Raises `DamagedCheckpoint` if it is cut short or has a wrong checksum.
    """
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            damaged = archive.testzip()
            if damaged:
                raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        version = state["format"]
    except (PermissionError, FileNotFoundError, MemoryError):
        raise
    except Exception as error:  # damaged bytes bring out errors of every class
        reason = (str(error) or type(error).__name__).splitlines()[0]
        raise DamagedCheckpoint(f"{path} is damaged ({reason}). Restore it, or move it away and run again.") from None
    if newest_version is not None:
        check_format(path, version, newest_version)
    return state


def step_paths(folder: Path) -> list[Path]:
    """Return the checkpoints that training can go on from, oldest first. Other files hold no optimizer's state."""
    return sorted(folder.glob(f"step-{'[0-9]' * 9}.pt"))


def step_of(path: Path) -> int:
    """Return the step after which one of the `step_paths` was written."""
    return int(path.stem.removeprefix("step-"))


class CheckpointFolder:
    """A run's `step-*.pt` files, of which the newest `keep` are kept, and its `best.pt`.

    They are written in the format `version`, and a newer one is refused.
    """

    def __init__(self, folder: Path, keep: int, version: int) -> None:
        self._folder = folder
        self._keep = keep
        self._version = version

    def save(self, step: int, state: dict[str, Any]) -> None:
        newest = self._folder / f"step-{step:09}.pt"
        for path in self._folder.glob(".*.tmp"):  # left by a kill, and taking room
            path.unlink()
        save(newest, state, self._version)
        # A checkpoint of a later step is one that was found damaged, and must not push this one out.
        up_to_this = [path for path in step_paths(self._folder) if path <= newest]
        for path in up_to_this[: -self._keep]:
            path.unlink()

    def save_best(self, state: dict[str, Any]) -> None:
        save(self._folder / BEST, state, self._version)

    def newest(self) -> dict[str, Any] | None:
        """Load the newest checkpoint that is not damaged. Return None if the folder has no checkpoint."""
        paths = step_paths(self._folder)
        for path in reversed(paths):
            try:
                return load(path, self._version)
            except DamagedCheckpoint:
                if path == paths[0]:
                    raise
                warn(f"{path} is damaged; going back to the checkpoint before it")
        return None
