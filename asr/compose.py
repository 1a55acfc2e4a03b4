"""Puts a run's settings together from a recipe's name and command-line overrides."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import torch
import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from asr.errors import SettingError, UserError
from asr.families import family_class, family_of
from asr.optim import Pipeline
from asr.progress import logger, note, warn
from asr.runs import RunFolder, naming
from asr.runs.started_settings import TypedCommand, keep_started_settings
from asr.settings import Settings, flatten, section_fields
from asr.settings.catalogue import Catalogue
from asr.settings.keys import LR_SCALE, is_under
from asr.settings.overrides import Override, parse_overrides
from asr.settings.sections import family_name, takes_encoder
from asr.stages import automatic, moved_corpus

Tree = dict[str, Any]

_SEARCH_PATH = "hydra.searchpath"
_REPLACEABLE_CLASSES = ("optim", "loss", "model", "encoder", "features")


@dataclass(frozen=True)
class Command:
    """A recipe with its overrides.

    Attributes:
        recipe: The recipe's name.
        choices: The overrides that choose a file of a group, such as optim=lamb.
        changes: The overrides that set or remove one key, such as optim.lr=0.1.
        catalogue: The recipes and the groups that there are.
    """

    recipe: str
    choices: list[Override]
    changes: list[Override]
    catalogue: Catalogue

    @classmethod
    def parse(cls, recipe: str, overrides: Sequence[str], config_dirs: Sequence[str | Path]) -> "Command":
        folders: list[object] = list(config_dirs)
        parsed = []
        for override in parse_overrides(overrides):
            if override.key == _SEARCH_PATH:
                entries = override.value()
                folders += entries if isinstance(entries, list) else [entries]
            else:
                parsed.append(override)
        catalogue = Catalogue(folders)
        catalogue.check_recipe(recipe)
        choices = [override for override in parsed if override.key in catalogue.groups]
        for choice in choices:
            catalogue.check_choice(choice)
        return cls(recipe, choices, [override for override in parsed if override not in choices], catalogue)

    @property
    def keys(self) -> list[str]:
        """The keys and the groups that the overrides name."""
        return [override.key for override in (*self.choices, *self.changes)]

    def replaces(self, section: str) -> bool:
        """Return whether the overrides choose a section's file or name its class."""
        return section in self.keys or f"{section}._target_" in self.keys


def compose(recipe: str = "demo", overrides: Sequence[str] = (), config_dirs: Sequence[str | Path] = ()) -> Settings:
    """Return a run's checked settings, with `exp_dir` filled in. `config_dirs` hold users' own recipes and groups.

    Where the recipe leaves settings `auto`, this reads the corpus. Where training has already started in the run's
    folder, the training settings that the overrides do not spell out are those that it started with.
    """
    command = Command.parse(recipe, overrides, config_dirs)
    tree = _tree(command)
    name = _folder_name(command, tree)
    exp_dir = str(tree.get("exp_dir") or naming.default_folder(recipe, name))
    folder = RunFolder(Path(exp_dir).expanduser())
    settings = automatic.resolve(tree, command.keys, folder)
    typed = TypedCommand(
        groups=[choice.key for choice in command.choices],
        keys=[change.key for change in command.changes],
        names_the_folder=folder.path.name == name,
        rivals=partial(_rivals, command, folder),
    )
    settings = keep_started_settings(typed, settings, folder, check=family_of)
    _check_optimizer_fits_model(settings)
    _warn_of_idle_overrides(command, settings)
    spelled = tuple(map(str, (*command.choices, *command.changes)))
    return replace(settings, overrides=spelled).in_folder(exp_dir)


def folder_name(recipe: str, overrides: Sequence[str], config_dirs: Sequence[str | Path] = ()) -> str:
    """Return the name of the folder that a run gets if it has no `exp_dir`. This reads no data."""
    command = Command.parse(recipe, overrides, config_dirs)
    with _without_messages():
        return _folder_name(command, _tree(command))


# Hydra merges the recipe with the chosen files. The changes of single keys are then applied to the result.


def _tree(command: Command) -> Tree:
    """Return the settings as plain data, unchecked and with `auto` still in them."""
    try:
        config = _merge_files(command)
        head = _head_for_encoder(config, command)
        if head:
            note(f"the recipe's model has its encoder built in, so {head} takes its place around the chosen encoder")
            command = replace(command, choices=[*command.choices, head])
            config = _merge_files(command)
        with open_dict(config):
            _drop_what_other_classes_lack(config, command)
            for change in command.changes:
                _apply(config, change)
            config.recipe = command.recipe
        tree: Any = OmegaConf.to_container(config, resolve=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        reason = " ".join(str(error).split("\n\n")[0].split())
        raise UserError(f"the settings of '{command.recipe}' cannot be put together: {reason}") from None
    tree.pop("tuned", None)  # it is only there for the optimizers' files to read
    _scale_learning_rates(tree)
    train = tree.get("train")
    if isinstance(train, dict) and isinstance(train.get("freeze"), str):
        train["freeze"] = [train["freeze"]]
    return tree


def _merge_files(command: Command) -> DictConfig:
    catalogue = command.catalogue
    folders = ",".join(QuotedString(f"file://{folder}", Quote.single).with_quotes() for folder in catalogue.folders)
    with hydra.initialize_config_dir(str(catalogue.folder_of(command.recipe)), version_base="1.3"):
        return hydra.compose(command.recipe, [f"{_SEARCH_PATH}=[{folders}]", *map(str, command.choices)])


def _target_of(section: str, config: DictConfig, command: Command) -> str | None:
    """Return the class that a section will have once the command's changes are applied."""
    key = f"{section}._target_"
    typed = next((change.text for change in command.changes if change.key == key), None)
    return typed or OmegaConf.select(config, key)


def _head_for_encoder(config: DictConfig, command: Command) -> Override | None:
    """Return the head of the run's family, if the command chooses an encoder that the recipe's model cannot take."""
    if not command.replaces("encoder") or command.replaces("model"):
        return None
    model = _target_of("model", config, command)
    loss = _target_of("loss", config, command)
    if model is None or loss is None or takes_encoder(model):
        return None
    choice = family_class(family_name(loss)).head_choice
    return Override("model", choice) if choice else None


def _drop_what_other_classes_lack(config: DictConfig, command: Command) -> None:
    """Where the command gives a section another class, leave out the recipe's keys that only the old class had."""
    for section in filter(command.replaces, _REPLACEABLE_CLASSES):
        target = _target_of(section, config, command)
        if target is None or not isinstance(config.get(section), DictConfig):
            continue
        fields = section_fields(section, target)
        foreign = [str(key) for key in config[section] if key not in fields and f"{section}.{key!s}" != LR_SCALE]
        for key in foreign:
            del config[section][key]
        left_out = [f"{section}.{key}" for key in foreign]
        if section == "model" and "encoder" in config and not command.replaces("encoder") and not takes_encoder(target):
            del config["encoder"]
            left_out.append("encoder")
        if left_out:
            note(f"{target} does not take the recipe's {', '.join(left_out)}: left out")


def _apply(config: DictConfig, change: Override) -> None:
    if is_under(change.key, "recipe") or is_under(change.key, "tuned"):
        raise UserError(
            f"there is no setting '{change.key}'. Name the recipe first, and set the learning rate with optim.lr."
        )
    if change.text is None:
        parent, _, name = change.key.rpartition(".")
        section = OmegaConf.select(config, parent) if parent else config
        if not isinstance(section, DictConfig) or name not in section:
            raise UserError(f"{change}: the recipe does not set that key, so there is nothing to remove")
        del section[name]
        return
    value = change.value()
    if change.is_verbatim:
        value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # an escaped "${" is no interpolation
    try:
        OmegaConf.update(config, change.key, value, force_add=True)
    except (ValueError, TypeError, IndexError):
        raise UserError(f"there is no setting '{change.key}'. Give a list as a whole, such as [1,2].") from None


def _scale_learning_rates(tree: Tree) -> None:
    """Multiply every learning rate by `optim.lr_scale`, and remove that key."""
    optim = tree.get("optim")
    if not isinstance(optim, dict):
        return
    scale = optim.pop("lr_scale", None)
    if scale is None:
        return
    if type(scale) not in (int, float) or not 0 < scale < math.inf:
        raise SettingError(LR_SCALE, scale, "a number above 0")
    if type(optim.get("lr")) not in (int, float):
        raise UserError(f"{LR_SCALE} multiplies optim.lr, which is not a number here. Set optim.lr.")
    groups = optim["groups"].values() if isinstance(optim.get("groups"), dict) else ()
    for section in optim, *groups:
        if isinstance(section, dict) and type(section.get("lr")) in (int, float):
            section["lr"] = float(f"{section['lr'] * scale:.12g}")


def _folder_name(command: Command, tree: Tree) -> str:
    """Name the run after its overrides. Their checked values are used, so that 1e-3 and 0.001 give the same name."""
    values = flatten(tree)
    with suppress(UserError):  # a key may be one that only a fine-tuned run's source has; other faults come up again
        values = flatten(automatic.draft(tree).values)
    named: dict[str, object] = {choice.key: choice.text for choice in command.choices}
    for change in command.changes:
        if change.text == automatic.AUTO:
            named[change.key] = change.text
        elif change.key == LR_SCALE and change.value() is not None:
            named[change.key] = f"{change.value():.12g}"
        else:
            named[change.key] = values.get(change.key, change.text)
    return moved_corpus.folder_name(named, tree)


def _rivals(command: Command, folder: RunFolder, group: str) -> Iterator[Settings]:
    """Yield the settings that the command would give with each file of a group that suits it."""
    others = [choice for choice in command.choices if choice.key != group]
    for option in command.catalogue.groups[group]:
        rival = replace(command, choices=[*others, Override(group, option)])
        try:
            with _without_messages():
                settings = automatic.resolve(_tree(rival), rival.keys, folder)
        except UserError:
            continue
        yield settings


@contextmanager
def _without_messages() -> Iterator[None]:
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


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
    for key in command.keys:
        for name, reason in idle.items():
            if is_under(key, name):
                warn(f"{key} has no effect {reason}")
