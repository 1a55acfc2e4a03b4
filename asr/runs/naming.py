"""Names the folders of runs after their overrides.

A single run and a sweep give the same run the same folder, so that each finds the other's work.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from asr.settings import affects_training
from asr.settings.keys import INIT_FROM, PLACE_KEYS

_DEFAULT = "default"
_UNSAFE = re.compile(r"[^\w.,=+-]+")
_DIGEST_AT_END = re.compile(r"(?:-|,id=)([0-9a-f]{8})$")
_LONGEST_NAME = 120  # in bytes
_LONGEST_SWEPT_NAME = 160


def folder_name(overrides: Mapping[str, object]) -> str:
    """Return a name made of the overrides that affect training, in alphabetical order.

    A name that would be too long, or that would hold unsafe characters, is shortened and ends in a digest.
    """
    exact = ",".join(f"{key}={_spelled(overrides[key])}" for key in sorted(overrides) if affects_training(key))
    name = _UNSAFE.sub("_", exact)
    if name == exact and len(name.encode()) <= _LONGEST_NAME:
        return name or _DEFAULT
    suffix = f"-{_digest(exact)}"
    return _shortened(name, _LONGEST_NAME - len(suffix)) + suffix


def with_tidy_paths(overrides: Mapping[str, object]) -> dict[str, object]:
    """Return the overrides with their paths spelled plainly, so that data/, ./data and data give one name."""
    paths = {key: overrides.get(key) for key in (*PLACE_KEYS, INIT_FROM)}
    return dict(overrides) | {key: _tidy(path) for key, path in paths.items() if isinstance(path, str)}


def is_named_after_overrides(folder: Path) -> bool:
    """Return whether a folder's name is made of overrides, as those of a sweep and most default ones are."""
    return "=" in folder.name


def recipe_folder(recipe: str) -> Path:
    """Return the folder above those runs of a recipe that have no `exp_dir`."""
    return Path("exp", recipe)


def default_folder(recipe: str, name: str) -> Path:
    """Return the folder of a run that has no `exp_dir`. `name` is its `folder_name`."""
    return folder_in(recipe_folder(recipe), name)


def folder_in(parent: Path, name: str) -> Path:
    """Return the folder under `parent` of the run whose `folder_name` is `name`."""
    folder = parent / name
    digest = _DIGEST_AT_END.search(name)
    if folder.exists() or not digest:
        return folder
    # A sweep gives a shortened name another beginning, but the same digest.
    return min(folder.parent.glob(f"*,id={digest[1]}"), default=folder)


def swept_folder(folder: Path, swept: Mapping[str, str]) -> Path:
    """Return the folder of one run of a sweep.

    Args:
        folder: The folder that the run would have as a single run.
        swept: For each key that the sweep varies, this run's override as it was typed.
    """
    overrides = [swept[key] for key in sorted(swept)]
    # A single run's name leaves out what does not affect training, but the runs of a sweep must differ.
    further = [swept[key] for key in sorted(swept) if not affects_training(key)]
    exact = ",".join([folder.name, *further])
    name = exact.removeprefix(f"{_DEFAULT},")
    earlier_digest = _DIGEST_AT_END.search(folder.name)
    if not earlier_digest and not _UNSAFE.search(name) and len(name.encode()) <= _LONGEST_SWEPT_NAME:
        return folder.with_name(name)
    digest = earlier_digest[1] if earlier_digest and not further else _digest(ascii(exact))
    # The digest finds the run again under any name.
    earlier = min(folder.parent.expanduser().glob(f"*[-=]{digest}"), default=None)
    if earlier:
        return folder.with_name(earlier.name)
    if not overrides:
        return folder
    # A shortened name may have lost the swept values, so this one is made of those alone.
    readable = ",".join(f"{key}={_last_path_part(swept[key].partition('=')[2])}" for key in sorted(swept))
    return folder.with_name(f"{_shortened(_UNSAFE.sub('_', readable), _LONGEST_SWEPT_NAME)},id={digest}")


def identity(folder: str) -> str:
    """Return a text that is the same for two folders of a sweep if they hold one run, spelled in two ways."""
    return folder.rpartition(",id=")[2]


def _tidy(paths: str) -> str:
    """Normalise a path, or each of several that are joined by +."""
    return "+".join(os.path.normpath(path) if path else path for path in paths.split("+"))


def _spelled(value: object) -> str:
    return "_".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _last_path_part(text: str) -> str:
    return text.rstrip("/").rpartition("/")[2]


def _shortened(name: str, most_bytes: int) -> str:
    return name.encode()[:most_bytes].decode(errors="ignore")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
