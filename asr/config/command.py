"""Sorts the overrides of a command by what they do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from asr.config.hydra_keys import FOLDER_KEYS, RUN_DIR, SEARCH_PATH, check_hydra_override, is_for_hydra
from asr.config.remembered import RememberedRun, remembered_run
from asr.config_files import EXPERIMENT
from asr.errors import UserError
from asr.settings.catalogue import Catalogue
from asr.settings.overrides import Override, key_of, parse_overrides
from asr.settings.sections import TOP_FIELDS

DEFAULT_RECIPE = "demo"


@dataclass(frozen=True)
class Command:
    """A recipe with its overrides.

    Attributes:
        recipe: The recipe's name.
        choices: The overrides that choose a file of a group, such as optim=lamb.
        additions: The overrides that merge a further file on top of the recipe, such as +experiment=smoke.
        changes: The overrides that set or remove one key, such as optim.lr=0.1.
        folders: The overrides hydra.run.dir and hydra.sweep.dir.
        hydra_overrides: The other overrides of Hydra's own settings, as they were typed.
        catalogue: The recipes and the groups that there are.
        remembered: The run whose stored settings take the place of the recipe, if the command goes on with one.
    """

    recipe: str
    choices: list[Override]
    additions: list[Override]
    changes: list[Override]
    folders: list[Override]
    hydra_overrides: list[str]
    catalogue: Catalogue
    remembered: RememberedRun | None

    @classmethod
    def parse(cls, recipe: str | None, overrides: Sequence[str], config_dirs: Sequence[str | Path]) -> "Command":
        """Check the names in a command. Without a recipe, it goes on with the run in `exp_dir`, or runs the demo."""
        catalogue = catalogue_of(overrides, config_dirs)
        remembered = remembered_run(overrides) if recipe is None else None
        if remembered:
            recipe = remembered.recipe
        else:
            recipe = DEFAULT_RECIPE if recipe is None else recipe
            catalogue.check_recipe(recipe)
        words = [word for word in overrides if not is_for_hydra(word)]
        choices, additions, changes = sort_overrides(remembered.news_among(words) if remembered else words, catalogue)
        folders = parse_overrides(word for word in overrides if key_of(word) in FOLDER_KEYS)
        handled_here = (SEARCH_PATH, *FOLDER_KEYS)
        for_hydra = [word for word in overrides if is_for_hydra(word) and key_of(word) not in handled_here]
        for word in for_hydra:
            check_hydra_override(word)
        command = cls(recipe, choices, additions, changes, folders, for_hydra, catalogue, remembered)
        if command.names_run_dir and "exp_dir" in command.keys:
            raise UserError(f"exp_dir and {RUN_DIR} both name the run's folder. Give only one of them.")
        return command

    @property
    def names_run_dir(self) -> bool:
        """Whether an override names the run's folder by hydra.run.dir."""
        return any(folder.key == RUN_DIR and folder.value() is not None for folder in self.folders)

    @property
    def keys(self) -> list[str]:
        """The keys and the groups that the overrides name."""
        return [override.key for override in (*self.choices, *self.changes)]

    @property
    def spelled(self) -> list[str]:
        """The overrides of the run's settings, each in one spelling. Only those that add a file begin with a +."""
        return [*map(str, self.choices), *(f"+{addition}" for addition in self.additions), *map(str, self.changes)]


def catalogue_of(overrides: Sequence[str], config_dirs: Sequence[str | Path]) -> Catalogue:
    """Return the files in asr's own folders, in `config_dirs`, and in the folders that hydra.searchpath lists."""
    folders: list[object] = list(config_dirs)
    for override in parse_overrides(word for word in overrides if key_of(word) == SEARCH_PATH):
        entries = override.value()
        folders += entries if isinstance(entries, list) else [entries]
    return Catalogue(folders)


def sort_overrides(words: Sequence[str], catalogue: Catalogue) -> tuple[list[Override], list[Override], list[Override]]:
    """Return the choices, the additions and the changes among overrides. Raises `UserError` if a file is missing."""
    choices = []
    additions = []
    changes = []
    for override in parse_overrides(words):
        if override.key in catalogue.groups:
            catalogue.check_choice(override)
            choices.append(override)
        elif override.key == EXPERIMENT or (override.key not in TOP_FIELDS and catalogue.options(override.key)):
            for name in added_files(override):
                catalogue.check_choice(Override(override.key, name))
            additions.append(override)
        else:
            changes.append(override)
    return choices, additions, changes


def added_files(addition: Override) -> list[str]:
    """Return the names of the files that an addition merges. It may list several, as in +experiment=[a,b]."""
    if addition.text is None:
        raise UserError(f"{addition}: only an override adds such a file, so leave that override out")
    return [str(name) for name in addition.value()] if addition.text.startswith("[") else [addition.text]
