"""Takes a folder for a run. A folder belongs to one set of training settings, and to one process at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import yaml
from filelock import FileLock, Timeout

from asr.errors import TrainingDiverged, UserError
from asr.files import make_folder, read_json, write_text
from asr.runs import changes
from asr.runs.changes import KEEP_CHECKPOINTS, Change
from asr.runs.folder import RunFolder
from asr.runs.provenance import provenance
from asr.settings import Settings, flatten, training_values
from asr.settings.keys import INIT_FROM, LENGTH_KEYS, with_values
from asr.settings.overrides import key_of

_UNSET = "(unset)"


def reserve(folder: RunFolder, settings: Settings) -> None:
    """Make the folder of a run that waits its turn, so that a report shows the run even if it never starts."""
    if not folder.path.exists():
        make_folder(folder.path, "exp_dir")
        folder.write_info(recipe=settings.recipe)
        folder.write_config(settings)


@contextmanager
def claim(folder: RunFolder, settings: Settings, device: torch.device, after_training: bool = False) -> Iterator[None]:
    """Lock the folder and store the settings in it. A folder that was trained with other settings is refused.

    `after_training` says that the command starts at a later stage than training, and so cannot extend the run.
    """
    with locked(folder):
        _check_is_ours(folder)
        # Until training starts, other settings may take the folder: they may follow from data that is being mended.
        pending = {}
        earlier_config = None
        if folder.has_started():
            pending = _allowed_changes(folder, settings, after_training)
            earlier_config = folder.config.read_text(encoding="utf-8")
        else:
            facts = {"recipe": settings.recipe, "overrides": settings.overrides, "synthetic": settings.corpus.synthetic}
            folder.write_info(**facts, parameters=None, ranks=1, sharded_share=0.0, **provenance(device))
            folder.update_info(first_places=changes.places(settings.values))
        folder.write_values(with_values(settings.values, {key: change.before for key, change in pending.items()}))
        try:
            yield
        except UserError as error:
            if isinstance(error, TrainingDiverged):
                folder.update_info(failure={"kind": "diverged", "message": str(error)})
            if not folder.has_started():
                folder.config.unlink()  # nothing came of the run, so corrected settings may have the folder
                folder.info.unlink()
            elif earlier_config is not None:
                _restore_config(folder, earlier_config, pending)
            raise


def _restore_config(folder: RunFolder, earlier_config: str, pending: Mapping[str, Change]) -> None:
    """Undo what a refused call has stored, but for the changes that a stage has checked and acted on."""
    earlier = yaml.safe_load(earlier_config)
    stored = flatten(folder.read_config())
    adopted = {key: change.now for key, change in pending.items() if stored[key] == change.now}
    # With the earlier limit, the next command would delete the checkpoints that this one was asked to keep.
    if flatten(earlier).get(KEEP_CHECKPOINTS, 0) < min(stored[KEEP_CHECKPOINTS], len(folder.step_checkpoints())):
        adopted[KEEP_CHECKPOINTS] = stored[KEEP_CHECKPOINTS]
    if adopted:
        folder.write_values(with_values(earlier, adopted))
    else:
        write_text(folder.config, earlier_config)


@contextmanager
def locked(folder: RunFolder, cure: str = "Wait for it, or set another exp_dir.") -> Iterator[None]:
    """Keep other processes out of the folder. If one is in it, the error ends with the `cure`."""
    make_folder(folder.path, "exp_dir")
    lock = FileLock(folder.path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is using {folder.path}. {cure}") from None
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
    refuse_imported(folder)  # which also refuses a newer format


def refuse_imported(folder: RunFolder) -> None:
    """Raise `UserError` if `asr run` is pointed at an imported model, which has no data to go on with."""
    if folder.is_imported():
        raise UserError(
            f"{folder.path} holds an imported model, which cannot be trained in place. To fine-tune it, give a recipe "
            f"such as custom/rnnt, train.init_from={folder.path} and another exp_dir. To score it, use `asr eval`."
        )


def _allowed_changes(folder: RunFolder, settings: Settings, after_training: bool) -> dict[str, Change]:
    """Return the changes of training settings that a stage has yet to check and adopt. Refuse any others."""
    differences = _differences(folder, settings)
    allowed = {key for key, change in differences.items() if changes.may_be_a_move(settings, key, change)}
    extends = changes.may_be_an_extension(settings, differences)
    if extends and not after_training:
        allowed |= differences.keys() & LENGTH_KEYS
    refused = {key: change for key, change in differences.items() if key not in allowed}
    if not refused:
        return differences
    cure = "Set another exp_dir, or restore these:"
    if refused.keys() <= set(LENGTH_KEYS):
        cure = f"{_advice_on_length(folder, extends)} {cure}"
    elif set(map(key_of, folder.read_overrides())) - set(map(key_of, settings.overrides)):
        cure = f"To go on with it as it is, leave out the recipe and give only exp_dir. {cure}"
    listed = "".join(f"\n  {key}: {before} there, {now} now" for key, (before, now) in refused.items())
    raise UserError(f"{folder.path} holds a run with other training settings. {cure}{listed}")


def _differences(folder: RunFolder, settings: Settings) -> dict[str, Change]:
    stored = folder.read_config()
    try:
        before = training_values(Settings.parse(stored))
    except UserError as error:
        raise UserError(f"{folder.config} cannot be read ({error}). Restore it, or set another exp_dir.") from None
    now = training_values(settings)
    if changes.is_same_path(before[INIT_FROM], now[INIT_FROM]):
        del before[INIT_FROM], now[INIT_FROM]
    pairs = {key: Change(before.get(key, _UNSET), now.get(key, _UNSET)) for key in sorted(before | now)}
    return {key: change for key, change in pairs.items() if change.before != change.now}


def _advice_on_length(folder: RunFolder, extends: bool) -> str:
    if extends:
        return "Extending it takes the stage train, so start at --stage train or before."
    if folder.read_info().get("extended"):
        kept = f", and its earlier models are in {folder.earlier}" if folder.earlier.exists() else ""
        return f"It has been extended{kept}. To use it as it is, run `asr run exp_dir={folder.path}`."
    return "A run can be made longer by an override that raises its length, but never shorter."
