"""Puts a command's settings together as plain data. They are not checked yet, and may still hold `auto`.

Hydra merges the files. The changes of single keys are then applied to the result.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from omegaconf import MISSING, DictConfig, OmegaConf, open_dict

from asr.config.command import Command
from asr.config.files import explaining_hydra_errors, merge_files, missing_header
from asr.config.own_choices import chosen_in_own_files
from asr.config.quiet import without_messages
from asr.config.stored import stored_config
from asr.config.values import Tree, apply_change, job_values, resolved_values, scale_learning_rates
from asr.families import family_class
from asr.progress import note
from asr.settings import flatten, section_fields
from asr.settings.key_names import check_key_names
from asr.settings.keys import LR_SCALE
from asr.settings.overrides import Override, key_of, lr_scale_among, parse_overrides
from asr.settings.sections import SECTIONS, family_name, takes_encoder
from asr.text.lm_settings import displaced_keys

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

    def chosen_in_files(self) -> Collection[str]:
        """Return the keys and the groups that the user's own files choose. A remembered run has chosen them all."""
        if not self.command.remembered:
            return chosen_in_own_files(self.command)
        from_recipe = {"optim"} if LR_SCALE in self.command.keys else set()
        return set(SECTIONS) - from_recipe

    @property
    def lr_scale(self) -> float:
        """The factor that this command, or else the first command of a remembered run, puts on the learning rates."""
        run = self.command.remembered
        return lr_scale_among([*parse_overrides(run.overrides if run else ()), *self.command.changes])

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
            config, added = stored_config(command, command.remembered, lambda other: merge(other).tree)
            head = None
        else:
            config, added, head = _config_of_files(command)
        with open_dict(config):
            _drop_what_other_classes_lack(config, command, [*added, head.key] if head else added)
            _drop_replaced_lm(config, command, added)
            for change in command.changes:
                apply_change(config, change)
            config.recipe = command.recipe
            tree = resolved_values(config, command)
    tree.pop("tuned", None)  # it is only there for the optimizers' files to read
    scale_learning_rates(tree)
    train = tree.get("train")
    for name in "freeze", "validate_on":  # a list of one needs no brackets
        if isinstance(train, dict) and isinstance(train.get(name), str):
            train[name] = [train[name]]
    return Merged(command, tree, config, added, head)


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
            raise missing_header(addition)
    with without_messages():
        plain = merge_files(replace(command, additions=[], hydra_overrides=[]))
    chosen = config.hydra.runtime.choices
    groups = [
        group for group in command.catalogue.groups if chosen.get(group) != plain.hydra.runtime.choices.get(group)
    ]
    before = flatten(job_values(plain, resolve=False))
    after = flatten(job_values(config, resolve=False))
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


def _drop_replaced_lm(config: DictConfig, command: Command, added: Collection[str]) -> None:
    """Where the command names a language model, leave out the one that the recipe names."""
    named = [change.key for change in command.changes if change.text not in (None, "null", "")]
    named += [key for key in added if key.startswith("lm.") and OmegaConf.select(config, key)]
    for name in displaced_keys([key.removeprefix("lm.") for key in named if key.startswith("lm.")]):
        if OmegaConf.select(config, f"lm.{name}"):
            config.lm[name] = None
            note(f"the command names a language model, so lm.{name} is left out")
