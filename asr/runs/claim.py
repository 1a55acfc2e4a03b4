"""Takes a folder for a run. A folder belongs to one set of training settings, and to one process at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from filelock import FileLock, Timeout

from asr.errors import TrainingDiverged, UserError
from asr.files import make_folder, read_json, write_text
from asr.runs.folder import RunFolder
from asr.runs.provenance import provenance
from asr.settings import Settings, training_values

_UNSET = "(unset)"


def reserve(folder: RunFolder, settings: Settings) -> None:
    """Make the folder of a run that waits its turn, so that a report shows the run even if it never starts."""
    if not folder.path.exists():
        make_folder(folder.path, "exp_dir")
        folder.write_info(recipe=settings.recipe)
        folder.write_config(settings)


@contextmanager
def claim(folder: RunFolder, settings: Settings, device: torch.device) -> Iterator[None]:
    """Lock the folder and store the settings in it. A folder that was trained with other settings is refused."""
    with _locked(folder):
        _check_is_ours(folder)
        # Until training starts, other settings may take the folder: they may follow from data that is being mended.
        if folder.has_started():
            _check_same_training(folder, settings)
        else:
            facts = {"recipe": settings.recipe, "overrides": settings.overrides, "synthetic": settings.corpus.synthetic}
            folder.write_info(**facts, parameters=None, ranks=1, sharded_share=0.0, **provenance(device))
        earlier_config = folder.config.read_text(encoding="utf-8") if folder.config.exists() else None
        folder.write_config(settings)
        try:
            yield
        except UserError as error:
            if isinstance(error, TrainingDiverged):
                folder.update_info(failure={"kind": "diverged", "message": str(error)})
            if not folder.has_started():
                folder.config.unlink()  # nothing came of the run, so corrected settings may have the folder
                folder.info.unlink()
            elif earlier_config is not None:
                write_text(folder.config, earlier_config)  # a refused call must not change the run's record
            raise


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    make_folder(folder.path, "exp_dir")
    lock = FileLock(folder.path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is using {folder.path}. Wait for it, or set another exp_dir.") from None
    try:
        yield
    finally:
        lock.release()


def _check_is_ours(folder: RunFolder) -> None:
    """Refuse a folder in which a run would overwrite the files of another program, or of a newer asr."""
    if not folder.info.exists():
        for path in folder.config, *folder.training_outputs:
            if path.exists():
                raise UserError(
                    f"{folder.path} holds {path.name} but no run.json, so it is no run's folder. Set another exp_dir."
                )
        return
    info = read_json(folder.info)
    if not isinstance(info, dict) or "format" not in info:
        raise UserError(f"{folder.info} was not written by asr, so this is no run's folder. Set another exp_dir.")
    folder.read_info()  # which refuses a newer format


def _check_same_training(folder: RunFolder, settings: Settings) -> None:
    stored = folder.read_config()
    try:
        before = training_values(Settings.parse(stored))
    except UserError as error:
        raise UserError(f"{folder.config} cannot be read ({error}). Restore it, or set another exp_dir.") from None
    now = training_values(settings)
    differences = [
        f"\n  {key}: {before.get(key, _UNSET)} there, {now.get(key, _UNSET)} now"
        for key in sorted(before | now)
        if before.get(key, _UNSET) != now.get(key, _UNSET)
    ]
    if differences:
        raise UserError(
            f"{folder.path} holds a run with other training settings. Set another exp_dir, or restore these:"
            + "".join(differences)
        )
