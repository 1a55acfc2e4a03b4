"""Keeps the code in a run's folder from running unasked.

A run's config.yaml names classes, and Python may find their modules inside the run's own folder: `python -m asr` and
a user's script can import from the folder in which they are. The run may be someone else's.
"""

import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from asr.errors import UserError

TRUST = "ASR_TRUST_RUN_CODE"


def refuse_own_code(config: dict, folder: Path) -> None:
    """Raise `UserError` if a `_target_` in a run's settings would import code from the run's folder."""
    if os.environ.get(TRUST) == "1":
        return
    for section, values in config.items():
        if not isinstance(values, dict) or "_target_" not in values:
            continue
        target = str(values["_target_"])
        for location in _files_to_import(target.rpartition(".")[0]):
            if _lies_in(location, folder) and not _is_installed(location):
                raise UserError(
                    f"{section}._target_={target} would run {location}, which is part of the run's folder. If you "
                    f"trust that code, set the environment variable {TRUST}=1."
                )


def refuse_own_commands(config: dict, folder: Path) -> None:
    """Raise `UserError` if a run's settings allow the shell commands of manifests that lie in the run's folder."""
    corpus = config.get("corpus")
    if os.environ.get(TRUST) == "1" or not isinstance(corpus, dict) or not corpus.get("allow_commands"):
        return
    bases = Path(), Path(str(corpus.get("root") or "")).expanduser()
    written = [str(corpus.get(name)) for name in ("train", "dev", "test")]
    parts = [os.path.expanduser(part) for text in written for part in (text, *text.split("+"))]
    manifests = [base / part for base in bases for part in parts]
    for path in *manifests, Path(str(config.get("cache_dir"))).expanduser():
        if path.exists() and _lies_in(path.absolute(), folder):
            raise UserError(
                f"the run's settings would run any shell commands in {path}, which is part of the run's folder. "
                "If you trust them, add corpus.allow_commands=true."
            )


def _files_to_import(module: str) -> Iterator[Path]:
    """Yield the files that importing a module would run, those of its packages too. This runs none of them."""
    parts = module.split(".")
    if module in sys.modules or parts[0] == "asr" or not all(parts):
        return
    folders: list[str] | None = None
    for depth, part in enumerate(parts, 1):
        imported = sys.modules.get(".".join(parts[:depth]))
        if imported is not None:
            folders = list(getattr(imported, "__path__", []))
            continue
        spec = importlib.util.find_spec(part) if folders is None else PathFinder.find_spec(part, folders)
        if spec is None:
            return
        if spec.origin and spec.has_location:
            yield Path(spec.origin).absolute()
        folders = list(spec.submodule_search_locations or [])


def _lies_in(file: Path, folder: Path) -> bool:
    """Return whether a file is in a folder, or is reached through a link in it."""
    return any(path.resolve().is_relative_to(folder.resolve()) for path in (file, *file.parents))


def _is_installed(file: Path) -> bool:
    """Return whether a file belongs to Python's environment, which lies inside the run's folder if `exp_dir=.`."""
    return any(file.is_relative_to(path) for path in map(sysconfig.get_path, ("purelib", "platlib", "stdlib")))
