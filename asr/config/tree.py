"""Puts a command's settings together as plain data. They are not checked yet, and may still hold `auto`.

Hydra merges the files. The changes of single keys are then applied to the result.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf, open_dict

from asr.config.command import Command, sort_overrides
from asr.config.files import explaining_hydra_errors, hydra_resolver, merge_files
from asr.config.hydra_keys import RUN_DIR
from asr.config.quiet import without_messages
from asr.config.remembered import RememberedRun
from asr.errors import SettingError, UserError
from asr.families import family_class
from asr.progress import note, warn
from asr.settings import flatten, section_fields
from asr.settings.key_names import check_key_names
from asr.settings.keys import LR_SCALE, affects_training, is_under
from asr.settings.overrides import Override, key_of
from asr.settings.sections import SECTIONS, family_name, takes_encoder

Tree = dict[str, Any]

_REPLACEABLE_CLASSES = ("optim", "loss", "model", "encoder", "features")
_OWN_DATA = "asr.local.custom.Custom"
_TAKEN_FROM_A_SOURCE_RUN = ("model", "encoder", "features")


@dataclass(frozen=True)
class Merged:
    """A command with its settings as plain data.

    Attributes:
        command: The command.
        tree: The settings.
        config: The same as Hydra holds them: unresolved, and with Hydra's own settings under `hydra`.
        added: The keys and the groups that the command's experiments change.
        head: The choice of a model that was made for the user, because the recipe's cannot take the chosen encoder.
    """

    command: Command
    tree: Tree
    config: DictConfig
    added: list[str]
    head: Override | None

    @property
    def typed(self) -> list[str]:
        """The keys and the groups that the command spells out, by an override or in an experiment."""
        return [*self.command.keys, *self.added]

    @property
    def decided(self) -> list[str]:
        """Those of `typed`, and those that the first command of a remembered run spelled out."""
        run = self.command.remembered
        return [*self.typed, *map(key_of, run.overrides if run else ())]

    @property
    def missing(self) -> list[str]:
        """The keys that must be given a value before the settings can be checked."""
        values = flatten(self.tree)
        keys = [key for key, value in values.items() if value == MISSING]
        lacks_data = values.get("corpus._target_") == _OWN_DATA and not values.get("corpus.train")
        return [*keys, "corpus.train"] if lacks_data else keys

    def check_key_names(self) -> None:
        """Refuse a mistyped key in the sections that the user has touched. This loads far less than a full check."""
        sections = {key.partition(".")[0] for key in self.typed}
        if flatten(self.tree).get("train.init_from"):
            sections -= set(_TAKEN_FROM_A_SOURCE_RUN)  # their classes are not known yet
        check_key_names(self.tree, sections)


def merge(command: Command) -> Merged:
    """Return the settings that a command gives, without checking them."""
    with explaining_hydra_errors(command):
        if command.remembered:
            config, added = _stored_config(command, command.remembered)
            head = None
        else:
            config, added, head = _config_of_files(command)
        with open_dict(config):
            _drop_what_other_classes_lack(config, command, [*added, head.key] if head else added)
            for change in command.changes:
                apply_change(config, change)
            config.recipe = command.recipe
            tree = _resolve(config, command)
    tree.pop("tuned", None)  # it is only there for the optimizers' files to read
    _scale_learning_rates(tree)
    train = tree.get("train")
    if isinstance(train, dict) and isinstance(train.get("freeze"), str):
        train["freeze"] = [train["freeze"]]
    return Merged(command, tree, config, added, head)


# The settings of a recipe.


def _config_of_files(command: Command) -> tuple[DictConfig, list[str], Override | None]:
    """Return the merged files, the keys and the groups that the additions change, and any head that had to be added."""
    config = merge_files(command)
    added = _changed_by_additions(config, command)
    head = _head_for_encoder(config, command, [*command.keys, *added])
    if not head:
        return config, added, None
    note(f"the recipe's model has its encoder built in, so {head} takes its place around the chosen encoder")
    return merge_files(replace(command, choices=[*command.choices, head])), added, head


def _changed_by_additions(config: DictConfig, command: Command) -> list[str]:
    if not command.additions:
        return []
    for addition in command.additions:
        if addition.key in config and addition.key not in SECTIONS:
            raise UserError(
                f"+{addition} puts its keys under '{addition.key}', which is no section of the settings. "
                "Make '# @package _global_' the first line of its file."
            )
    plain = merge_files(replace(command, additions=[], hydra_overrides=[]))
    chosen = config.hydra.runtime.choices
    groups = [
        group for group in command.catalogue.groups if chosen.get(group) != plain.hydra.runtime.choices.get(group)
    ]
    before = flatten(_job_values(plain, resolve=False))
    after = flatten(_job_values(config, resolve=False))
    return groups + [key for key, value in after.items() if key not in before or before[key] != value]


def _replaces(keys: Collection[str], section: str) -> bool:
    """Return whether one of the keys chooses a section's file or names its class."""
    return section in keys or f"{section}._target_" in keys


def _target_of(section: str, config: DictConfig, command: Command) -> str | None:
    """Return the class that a section will have once the command's changes are applied."""
    key = f"{section}._target_"
    typed = next((change.text for change in command.changes if change.key == key), None)
    return typed or OmegaConf.select(config, key)


def _head_for_encoder(config: DictConfig, command: Command, decided: Collection[str]) -> Override | None:
    """Return the head of the run's family, if the user has chosen an encoder that the recipe's model cannot take."""
    if not _replaces(decided, "encoder") or _replaces(decided, "model"):
        return None
    model = _target_of("model", config, command)
    loss = _target_of("loss", config, command)
    if model is None or loss is None or takes_encoder(model):
        return None
    choice = family_class(family_name(loss)).head_choice
    return Override("model", choice) if choice else None


def _drop_what_other_classes_lack(config: DictConfig, command: Command, added: Collection[str]) -> None:
    """Where a section gets another class, leave out the recipe's keys that only the old class had."""
    decided = [*command.keys, *added]
    for section in _REPLACEABLE_CLASSES:
        target = _target_of(section, config, command)
        if not _replaces(decided, section) or target is None or not isinstance(config.get(section), DictConfig):
            continue
        # Where an experiment has chosen the class, an unknown key that it sets is a mistake, which must be reported.
        kept = [LR_SCALE] if _replaces(command.keys, section) else [LR_SCALE, *added]
        fields = section_fields(section, target)
        foreign = [str(key) for key in config[section] if key not in fields and f"{section}.{key!s}" not in kept]
        for key in foreign:
            del config[section][key]
        left_out = [f"{section}.{key}" for key in foreign]
        has_idle_encoder = section == "model" and "encoder" in config and not takes_encoder(target)
        if has_idle_encoder and not _replaces(decided, "encoder"):
            del config["encoder"]
            left_out.append("encoder")
        if left_out:
            note(f"{target} does not take the recipe's {', '.join(left_out)}: left out")


# The settings of a stored run.


def _stored_config(command: Command, run: RememberedRun) -> tuple[DictConfig, list[str]]:
    """Return the run's stored settings with the command's files in place, and the keys that its additions change."""
    values = escaped(run.values)
    sections = [choice.key for choice in command.choices if affects_training(choice.key)]
    if LR_SCALE in command.keys:
        sections.append("optim")  # the stored learning rates are already scaled, so the factor needs the recipe's
    added = []
    if sections or command.additions:
        stored = flatten(values)
        _take_from_recipe(values, command, run, sections)
        if command.additions:
            taken = flatten(values)
            added = [key for key in stored | taken if stored.get(key) != taken.get(key)]
    incidental = [choice for choice in command.choices if not affects_training(choice.key)]
    config = merge_files(replace(command, choices=incidental))
    for choice in incidental:
        if choice.key != "decode":  # a file of that group sets only the search, and the run keeps its other keys
            values.pop(choice.key, None)
    with open_dict(config):
        chosen = _job_values(config, resolve=False)
        config.merge_with(values, chosen)
    return config, added


def _take_from_recipe(values: Tree, command: Command, run: RememberedRun, sections: Collection[str]) -> None:
    """Replace `sections` of a run's values by those that its recipe gives, and apply what the additions change."""
    catalogue = command.catalogue
    if not catalogue.has_recipe(run.recipe):
        raise UserError(
            f"these overrides need the recipe of {run.folder.path}, and there is no recipe '{run.recipe}'. "
            "Add the --config-dir that holds it."
        )
    files = [word for word in run.overrides if word.startswith("+") or key_of(word) in catalogue.groups]
    typed = [*map(str, command.choices), *map(str, command.additions)]
    before = _values_of_files(command, files)
    after = _values_of_files(command, [*files, *typed])
    earlier = flatten(before)
    later = flatten(after)
    for section in SECTIONS:
        if section in sections or earlier.get(f"{section}._target_") != later.get(f"{section}._target_"):
            values[section] = after.get(section, {})
        elif isinstance(values.get(section), dict):
            _apply_difference(values[section], before.get(section, {}), after.get(section, {}))
    values |= {key: value for key, value in after.items() if key not in SECTIONS and value != before.get(key)}


def _values_of_files(command: Command, words: list[str]) -> Tree:
    choices, additions, _ = sort_overrides(words, command.catalogue)
    of_recipe = replace(command, choices=choices, additions=additions, changes=[], folders=[], remembered=None)
    with without_messages():
        return escaped(merge(of_recipe).tree)


def _apply_difference(section: Tree, before: Tree, after: Tree) -> None:
    for key in before.keys() - after.keys():
        section.pop(key, None)
    section |= {key: value for key, value in after.items() if key not in before or before[key] != value}


def escaped(value: Any) -> Any:
    """Return a copy of plain data in which no "${" starts an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


# The changes of single keys, and the interpolations.


def apply_change(config: DictConfig, change: Override) -> None:
    """Set or remove one key of the merged files."""
    if is_under(change.key, "recipe") or is_under(change.key, "tuned"):
        raise UserError(
            f"there is no setting '{change.key}'. Name the recipe first, and set the learning rate with optim.lr."
        )
    if change.key == "hydra":
        raise UserError(f"{change} is not allowed: hydra is a section, so set a key such as {RUN_DIR}")
    if change.text is None:
        parent, _, name = change.key.rpartition(".")
        section = OmegaConf.select(config, parent) if parent else config
        if not isinstance(section, DictConfig) or name not in section:
            raise UserError(f"{change}: the recipe does not set that key, so there is nothing to remove")
        del section[name]
        return
    value = escaped(change.value()) if change.is_verbatim else change.value()
    try:
        OmegaConf.update(config, change.key, value, force_add=True)
    except (ValueError, TypeError, IndexError):
        raise UserError(f"there is no setting '{change.key}'. Give a list as a whole, such as [1,2].") from None


def _resolve(config: DictConfig, command: Command) -> Tree:
    """Return the run's settings with all interpolations resolved, and with hydra.run.dir as `exp_dir`."""
    hydra = config.hydra
    if hydra.job.chdir or hydra.callbacks or not OmegaConf.is_missing(hydra.sweep, "subdir"):
        warn("hydra.job.chdir, hydra.sweep.subdir and hydra.callbacks have no effect, though a file sets one of them")
    apply_folders(config, command)
    with hydra_resolver(config):
        tree = _job_values(config, resolve=True)
        if not OmegaConf.is_missing(hydra.run, "dir") and (command.names_run_dir or not tree.get("exp_dir")):
            tree["exp_dir"] = hydra.run.dir
    return tree


def apply_folders(config: DictConfig, command: Command) -> None:
    """Set hydra.run.dir and hydra.sweep.dir as the command says, and hydra.job.override_dirname, which they may use."""
    job = config.hydra.job
    job.override_dirname = escaped(_override_dirname(command, job.config.override_dirname))
    for folder in command.folders:
        OmegaConf.update(config, folder.key, folder.value() or MISSING)


def _override_dirname(command: Command, style: DictConfig) -> str:
    """Return the value of hydra.job.override_dirname. Hydra's own lacks the overrides that it was not given."""
    words = sorted(word for word in command.spelled if key_of(word) not in style.exclude_keys)
    return str(style.item_sep.join(words).replace("=", style.kv_sep))


def _job_values(config: DictConfig, resolve: bool) -> Tree:
    """Return all settings but Hydra's own, as plain data."""
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values: Any = OmegaConf.to_container(job, resolve=resolve)
    return values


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
