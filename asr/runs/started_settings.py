"""Decides whether a command is the one that started a run, and if so gives it the run's training settings.

A run keeps its settings when a default has changed. It must not keep them against another command, whose results
the user would then mistake the run's for. Such a command keeps its own settings, which claiming the folder refuses.
"""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from asr.errors import UserError
from asr.progress import warn
from asr.runs.changes import KEEP_CHECKPOINTS
from asr.runs.folder import RunFolder
from asr.runs.migrations import FIRST_LEARNING_RATES, FIRST_VALUES
from asr.runs.resuming import Tree, started_config, with_started_values
from asr.settings import Settings, affects_training, flatten, training_values
from asr.settings.keys import LR_SCALE, PLACE_KEYS, as_override, is_under, with_values
from asr.settings.overrides import key_of, parse_overrides


@dataclass(frozen=True)
class TypedCommand:
    """What a command spells out.

    Attributes:
        groups: The groups in which it chooses a file, such as optim for optim=lamb.
        choices: The override that chooses each of those files, unless an experiment does.
        keys: The single keys that it sets or removes.
        lr_scale: The value that it gives to `optim.lr_scale`, if any.
        names_the_folder: Whether the folder is named after the overrides, which shows that the run started with them.
        rivals: Gives, for a group, each possible choice and the settings that the command would have with it.
    """

    groups: Collection[str]
    choices: Mapping[str, str]
    keys: Collection[str]
    lr_scale: float | None
    names_the_folder: bool
    rivals: Callable[[str], Iterable[tuple[str, Settings]]]

    @property
    def names(self) -> set[str]:
        """The groups and the keys together."""
        return {*self.groups, *self.keys}


def keep_started_settings(
    command: TypedCommand, settings: Settings, folder: RunFolder, check: Callable[[Settings], object]
) -> Settings:
    """Return the settings with which the command goes on in `folder`, and warn of the values that are kept.

    Args:
        command: What the command spells out.
        settings: The settings that the command would give a new run.
        folder: The run's folder, which need not exist.
        check: Raises `UserError` if settings do not belong together.
    """
    started = started_config(folder)
    if started is None or started.get("recipe") != settings.recipe:
        return settings
    try:
        tree = with_started_values(settings.values, started, _spelled_out(command, settings, started, folder))
        kept = Settings.parse(with_values(tree, _checkpoints_to_keep(command, settings, started)))
        check(kept)
        dropped = _dropped(command, folder)
    except UserError:
        return settings  # claiming the folder will say what is wrong
    before = training_values(kept)
    now = training_values(settings)
    differing = [key for key in before | now if before.get(key) != now.get(key)]
    if any(_decides(name, key) for name in dropped for key in differing):
        return settings
    keys = [key for key in differing if key in before]
    if keys:
        new = " ".join(as_override(key, now[key]) for key in keys if key in now)
        warn(
            f"keeping {' '.join(as_override(key, before[key]) for key in keys)}, with which {folder.path} began. "
            f"In another exp_dir, this command would give {new or 'none of these'}."
        )
    return kept


def _checkpoints_to_keep(command: TypedCommand, settings: Settings, started: Tree) -> dict[str, int]:
    """Return the run's own number of kept checkpoints, if the command would lower it without saying so."""
    stored = flatten(started).get(KEEP_CHECKPOINTS)
    if KEEP_CHECKPOINTS in command.keys or not isinstance(stored, int) or stored <= settings.train.keep_checkpoints:
        return {}
    return {KEEP_CHECKPOINTS: stored}


def _dropped(command: TypedCommand, folder: RunFolder) -> set[str]:
    """Return the keys and groups that the run's first command spelled out, and that this one does not."""
    return set(map(key_of, folder.read_overrides())) - command.names


def _decides(name: str, key: str) -> bool:
    """Return whether an override of the key or group `name` decides the value of `key`."""
    if name == LR_SCALE:
        return is_under(key, "optim") and key.endswith(".lr")
    return is_under(key, name)


def _spelled_out(command: TypedCommand, settings: Settings, started: Tree, folder: RunFolder) -> set[str]:
    """Return the keys and sections whose values are the command's to decide, and not the folder's."""
    typed = set(command.keys)
    now = flatten(settings.values)
    before = flatten(started)
    typed |= {key.partition(".")[0] for key in typed if key.endswith("._target_") and now.get(key) != before.get(key)}
    # A recipe of one's own may hold the path of its data, and is then where the user says that the data has moved.
    typed |= {key for key in PLACE_KEYS if _exists(now.get(key)) and not _exists(before.get(key))}
    if command.names_the_folder:
        return typed
    if LR_SCALE in typed and not _started_with_scale(command.lr_scale, started, folder):
        typed |= {key for key in now if _decides(LR_SCALE, key)}
    typed |= {group for group in command.groups if _is_another_choice(command, group, settings, started, folder)}
    if "model" in typed:
        typed.add("encoder")
    return typed


def _started_with_scale(scale: float | None, started: Tree, folder: RunFolder) -> bool:
    """Return whether the run's first command had this `optim.lr_scale`. The recipe may have been tuned since."""
    if scale is None:
        return False
    recorded = parse_overrides(folder.read_overrides())
    if recorded:
        return any(override.key == LR_SCALE and override.value() == scale for override in recorded)
    optim = started.get("optim", {})
    unscaled = FIRST_LEARNING_RATES.get((started["recipe"], optim.get("_target_")))
    return unscaled is not None and math.isclose(optim["lr"], scale * unscaled)


def _exists(path: object) -> bool:
    return isinstance(path, str) and os.path.exists(os.path.expanduser(path))


def _is_another_choice(command: TypedCommand, group: str, settings: Settings, started: Tree, folder: RunFolder) -> bool:
    """Return whether a choice such as optim=lamb is not the one that the run started with.

    If the first command left the choice to the recipe, or was not recorded, only values can be compared. If they
    differ, either the chosen file has changed since, or another one was chosen. It is the latter if the class differs,
    or if another file of the group fits better.
    """
    stored = {key: value for key, value in flatten(started).items() if is_under(key, group)}
    recorded = folder.read_overrides()
    first_values = {} if recorded else FIRST_VALUES

    def differences(choice: str, candidate: Settings) -> set[str]:
        values = {key: value for key, value in training_values(candidate).items() if is_under(key, group)}
        keys = (stored.keys() | values.keys()) - command.names
        keys -= {key for key, first in first_values.get(choice, {}).items() if stored.get(key) == first}
        return {key for key in keys if as_override(key, stored.get(key)) != as_override(key, values.get(key))}

    if not affects_training(group):
        return False
    chosen = command.choices.get(group, "")
    if chosen and group in map(key_of, recorded):
        return chosen not in recorded
    own = differences(chosen, settings)
    if not own or f"{group}._target_" in own:
        return bool(own)
    return any(len(differences(choice, rival)) < len(own) for choice, rival in command.rivals(group))
