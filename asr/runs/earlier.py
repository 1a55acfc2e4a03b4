"""Keeps a run's model and results in earlier/ before training replaces them. No weights are deleted unasked.

Each folder in earlier/ is laid out like a run's, so every command that takes a run takes it too.
"""

import os
import shutil
from pathlib import Path

from asr.runs.folder import RunFolder, unused_path


def keep_finished_model(folder: RunFolder) -> Path:
    """Put a finished run's model and results aside, and mark the run as unfinished. Return where they are."""
    kept = folder.earlier / f"step-{folder.read_info()['steps']}"
    outdated = [path for path in (folder.model, folder.averaged_model) if path.exists()]
    # If those are gone and the copy is there, this call has been made before, and was killed in its midst.
    if outdated or not kept.exists():
        kept = _copy_run(folder, kept)
    for path in outdated:
        path.unlink()
    folder.mark_unfinished()
    return kept


def keep_leftovers(folder: RunFolder) -> Path | None:
    """Put aside the weights and results in a folder whose training starts anew. Return where they are, if any."""
    weights = folder.stored_checkpoints().values()
    kept = None
    if weights or folder.results.exists():
        kept = _copy_run(folder, folder.earlier / "before-restart")
    folder.mark_unfinished()
    for path in weights:
        path.unlink()
    return kept


def _copy_run(folder: RunFolder, wanted: Path) -> Path:
    """Copy a run but for its logs and its older steps. The copy gets its name only once it is whole."""
    copy = RunFolder(folder.earlier / ".partial")
    shutil.rmtree(copy.path, ignore_errors=True)
    copy.checkpoints.mkdir(parents=True)
    older_steps = folder.step_checkpoints()[:-1]
    for path in *folder.stored_checkpoints().values(), *folder.frozen_files():
        if path not in older_steps:
            _link_or_copy(path, copy.checkpoints / path.name)
    for path in folder.config, folder.info, folder.results, folder.data_report:
        if path.exists():
            shutil.copy2(path, copy.path)
    for path in folder.lang, folder.decodings:
        if path.exists():
            shutil.copytree(path, copy.path / path.name)
    return copy.path.rename(unused_path(wanted))


def _link_or_copy(source: Path, target: Path) -> None:
    """Give a checkpoint a second name. That takes no room, and is safe since none is ever written in place."""
    try:
        os.link(source.resolve(), target)
    except OSError:  # the file system has no hard links
        shutil.copy2(source, target)
