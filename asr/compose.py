"""Puts a run's checked settings together from a recipe's name and command-line overrides."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from asr.config.command import DEFAULT_RECIPE, Command, added_files
from asr.config.quiet import without_messages
from asr.config.tree import Merged, merge
from asr.config.values import Tree
from asr.errors import UserError
from asr.families import family_of
from asr.optim import Pipeline
from asr.progress import note, warn
from asr.runs import RunFolder, naming
from asr.runs.started_settings import TypedCommand, keep_started_settings
from asr.settings import Settings, flatten
from asr.settings.keys import LR_SCALE, is_under
from asr.settings.overrides import Override, key_of
from asr.stages import automatic, little_data, moved_corpus


def compose(
    recipe: str | None = DEFAULT_RECIPE, overrides: Sequence[str] = (), config_dirs: Sequence[str | Path] = ()
) -> Settings:
    """Return a run's checked settings, with `exp_dir` filled in. `config_dirs` hold users' own recipes and groups.

    Where the recipe leaves settings `auto`, this reads the corpus. Where training has already started in the run's
    folder, the training settings that the overrides do not spell out are those that it started with. With None for
    the recipe, the settings that are stored in `exp_dir` take the recipe's place.
    """
    return checked_settings(merge(Command.parse(recipe, overrides, config_dirs)))


def checked_settings(merged: Merged) -> Settings:
    """Return the checked settings of a command whose files and overrides have been merged."""
    command = merged.command
    name = _folder_name(command, merged.tree)
    exp_dir = str(merged.tree.get("exp_dir") or naming.default_folder(command.recipe, name))
    folder = RunFolder(Path(exp_dir).expanduser())
    if command.remembered:
        note(f"using the settings that {folder.path} has stored, which come from the recipe {command.recipe}")
        little_data.refuse_change(command.remembered.values, merged.tree)
    settings = automatic.resolve(merged.tree, merged.decided, folder, merged.lr_scale, merged.chosen_in_files)
    if _may_keep_started_settings(command, folder):
        groups = [key for key in merged.typed if key in command.catalogue.groups]
        typed = TypedCommand(
            groups=groups,
            choices={choice.key: str(choice) for choice in command.choices},
            keys=[key for key in merged.typed if key not in groups],
            lr_scale=next((change.value() for change in command.changes if change.key == LR_SCALE), None),
            names_the_folder=folder.path.name == name and not command.additions,
            rivals=partial(_rivals, command, folder),
        )
        settings = keep_started_settings(typed, settings, folder, check=family_of)
    _check_optimizer_fits_model(settings)
    _warn_of_idle_overrides(command, settings)
    return replace(settings, overrides=_overrides_to_record(command, exp_dir)).in_folder(exp_dir)


def folder_name(recipe: str, overrides: Sequence[str], config_dirs: Sequence[str | Path] = ()) -> str:
    """Return the name of the folder that a run gets if it has no `exp_dir`."""
    command = Command.parse(recipe, overrides, config_dirs)
    with without_messages():
        return _folder_name(command, merge(command).tree)


def _folder_name(command: Command, tree: Tree) -> str:
    """Name the run after its overrides. Their checked values are used, so that 1e-3 and 0.001 give the same name."""
    values = flatten(tree)
    with suppress(UserError):  # a key may be one that only a fine-tuned run's source has; other faults come up again
        values = flatten(automatic.draft(tree).values)
    named: dict[str, object] = {choice.key: choice.text for choice in command.choices}
    named |= {addition.key: "+".join(added_files(addition)) for addition in command.additions}
    for change in command.changes:
        if change.text == automatic.AUTO:
            named[change.key] = change.text
        elif change.key == LR_SCALE and change.value() is not None:
            named[change.key] = f"{change.value():.12g}"
        else:
            named[change.key] = values.get(change.key, change.text)
    return moved_corpus.folder_name(named, tree)


def _may_keep_started_settings(command: Command, folder: RunFolder) -> bool:
    """Return False if the run started with other experiments, since their values are no defaults that have changed."""
    if command.remembered:
        return True
    try:
        started_with = {word for word in folder.read_overrides() if str(word).startswith("+")}
    except (UserError, OSError):
        return False  # claiming the folder will say what is wrong with it
    return started_with <= set(command.spelled)


def _overrides_to_record(command: Command, exp_dir: str) -> tuple[str, ...]:
    """Return the overrides that give these settings together with the recipe."""
    words = [*(command.remembered.overrides if command.remembered else ()), *command.spelled]
    if command.names_run_dir:
        words.append(f"exp_dir={exp_dir}")
    return tuple({key_of(word): word for word in words}.values())


def _rivals(command: Command, folder: RunFolder, group: str) -> Iterator[tuple[str, Settings]]:
    """Yield each choice in a group that suits the command, with the settings that it would give."""
    others = [choice for choice in command.choices if choice.key != group]
    for option in command.catalogue.groups[group]:
        choice = Override(group, option)
        try:
            with without_messages():
                rival = merge(replace(command, choices=[*others, choice]))
                settings = automatic.resolve(rival.tree, rival.decided, folder, rival.lr_scale, rival.chosen_in_files)
        except UserError:
            continue
        yield str(choice), settings


# The last checks, which need all sections together.


def _check_optimizer_fits_model(settings: Settings) -> None:
    """Build the optimizer on a model without memory, so that a wrong pattern or shape is refused before any work."""
    if settings.optim.groups or not issubclass(settings.optim.optimizer_class, Pipeline):
        with torch.device("meta"):
            model = family_of(settings).build_model(2, 2)  # the parameters' names do not depend on the data
        settings.optim.build(model.named_parameters())


def _warn_of_idle_overrides(command: Command, settings: Settings) -> None:
    idle = family_of(settings).idle_settings()
    if settings.train.global_batch:
        idle["train.batch_seconds"] = "unless train.global_batch=null"
    if settings.features.train_from != "audio":
        idle["augment.any_speed"] = "without features.train_from=audio"
    if settings.augment.noise is None:
        idle |= dict.fromkeys(("augment.noise_share", "augment.noise_snr"), "without augment.noise")
    if settings.augment.reverb is None:
        idle["augment.reverb_share"] = "without augment.reverb"
    for key in command.keys:
        for name, reason in idle.items():
            if is_under(key, name):
                warn(f"{key} has no effect {reason}")
