"""Puts the settings that a run has stored in the place of a recipe."""

from collections.abc import Callable, Collection
from dataclasses import replace

from omegaconf import DictConfig, open_dict

from asr.config.command import Command, sort_overrides
from asr.config.files import merge_files
from asr.config.quiet import without_messages
from asr.config.remembered import RememberedRun
from asr.config.values import Tree, escaped, job_values
from asr.errors import UserError
from asr.settings import flatten
from asr.settings.keys import LR_SCALE, affects_training
from asr.settings.overrides import key_of
from asr.settings.sections import SECTIONS

TreeOf = Callable[[Command], Tree]


def stored_config(command: Command, run: RememberedRun, tree_of: TreeOf) -> tuple[DictConfig, list[str]]:
    """Return the run's stored settings with the command's files in place, and the keys that its additions change.

    `tree_of` gives the settings of a command that starts from its recipe.
    """
    values = escaped(run.values)
    sections = [choice.key for choice in command.choices if affects_training(choice.key)]
    if LR_SCALE in command.keys:
        sections.append("optim")  # the stored learning rates are already scaled, so the factor needs the recipe's
    added = []
    if sections or command.additions:
        stored = flatten(values)
        _take_from_recipe(values, command, run, sections, tree_of)
        if command.additions:
            taken = flatten(values)
            added = [key for key in stored | taken if stored.get(key) != taken.get(key)]
    incidental = [choice for choice in command.choices if not affects_training(choice.key)]
    config = merge_files(replace(command, choices=incidental))
    for choice in incidental:
        if choice.key != "decode":  # a file of that group sets only the search, and the run keeps its other keys
            values.pop(choice.key, None)
    with open_dict(config):
        chosen = job_values(config, resolve=False)
        config.merge_with(values, chosen)
    return config, added


def _take_from_recipe(
    values: Tree, command: Command, run: RememberedRun, sections: Collection[str], tree_of: TreeOf
) -> None:
    """Replace `sections` of a run's values by those that its recipe gives, and apply what the additions change."""
    catalogue = command.catalogue
    if not catalogue.has_recipe(run.recipe):
        raise UserError(
            f"these overrides need the recipe of {run.folder.path}, and there is no recipe '{run.recipe}'. "
            "Add the --config-dir that holds it."
        )
    files = [word for word in run.overrides if word.startswith("+") or key_of(word) in catalogue.groups]
    typed = [*map(str, command.choices), *map(str, command.additions)]
    before = _values_of_files(command, files, tree_of)
    after = _values_of_files(command, [*files, *typed], tree_of)
    earlier = flatten(before)
    later = flatten(after)
    for section in SECTIONS:
        if section in sections or earlier.get(f"{section}._target_") != later.get(f"{section}._target_"):
            values[section] = after.get(section, {})
        elif isinstance(values.get(section), dict):
            _apply_difference(values[section], before.get(section, {}), after.get(section, {}))
    values |= {key: value for key, value in after.items() if key not in SECTIONS and value != before.get(key)}


def _values_of_files(command: Command, words: list[str], tree_of: TreeOf) -> Tree:
    choices, additions, _ = sort_overrides(words, command.catalogue)
    of_recipe = replace(command, choices=choices, additions=additions, changes=[], folders=[], remembered=None)
    with without_messages():
        return escaped(tree_of(of_recipe))


def _apply_difference(section: Tree, before: Tree, after: Tree) -> None:
    for key in before.keys() - after.keys():
        section.pop(key, None)
    section |= {key: value for key, value in after.items() if key not in before or before[key] != value}
