"""Finds the recipes, and the choices of each group, in conf/, in recipes/ and in a user's own folders."""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from asr.errors import UserError, suggestion
from asr.settings.overrides import Override

_PACKAGE_PREFIX = "pkg://"
# These groups are newer than the first release, in which a user could keep recipes in folders of the same names.
_GROUPS_THAT_MAY_HOLD_RECIPES = ("encoder", "kernels")
_RECIPE_HEADER = re.compile(rb"^\s*#\s*@package:?\s+_global_\s*$", re.MULTILINE)


class Catalogue:
    """The YAML files that a command can name.

    Args:
        config_dirs: A user's own folders, or packages as pkg://NAME. Their files come before those of asr.

    Attributes:
        folders: All folders, in the order in which they are searched.
        groups: The choices of each group. The groups are the subfolders of conf/.
        recipes: The names of all other YAML files, but for those at the top of conf/.
    """

    def __init__(self, config_dirs: Sequence[object] = ()) -> None:
        self._conf = _folder("pkg://asr.conf")
        self.folders = [*map(_folder, config_dirs), _folder("pkg://asr.recipes"), self._conf]
        self.groups: dict[str, list[str]] = {path.parent.name: [] for path in self._conf.glob("*/*.yaml")}
        self.recipes: list[str] = []
        names = {f"{path.parent.name}/{path.stem}" for folder in self.folders for path in folder.glob("*/*.yaml")}
        names |= {path.stem for folder in self.folders[:-1] for path in folder.glob("*.yaml") if path.stem != "base"}
        for name in sorted(names):
            group, _, choice = name.partition("/")
            if choice and group in self.groups and not self._is_recipe_in_group(group, choice):
                self.groups[group].append(choice)
            else:
                self.recipes.append(name)

    def _is_recipe_in_group(self, group: str, choice: str) -> bool:
        if group not in _GROUPS_THAT_MAY_HOLD_RECIPES:
            return False
        name = f"{group}/{choice}"
        content = (self.folder_of(name) / f"{name}.yaml").read_bytes()
        return _RECIPE_HEADER.search(content) is not None

    def check_recipe(self, recipe: str) -> None:
        if recipe not in self.recipes:
            hint = suggestion(recipe, self.recipes)
            raise UserError(f"there is no recipe '{recipe}'.{hint} The recipes are {', '.join(self.recipes)}.")

    def check_choice(self, choice: Override) -> None:
        """Raise `UserError` unless an override such as optim=lamb names a file of its group."""
        options = self.groups[choice.key]
        if choice.text is None:
            raise UserError(f"{choice}: a group cannot be removed. Choose one of {', '.join(options)}.")
        if choice.text not in options:
            hint = suggestion(choice.text, options)
            raise UserError(f"there is no {choice}.{hint} The choices are {', '.join(options)}.")

    def folder_of(self, name: str) -> Path:
        """Return the first folder that holds the file `name`, such as "an4/rnnt" or "optim/lamb"."""
        return next(folder for folder in self.folders if (folder / f"{name}.yaml").exists())

    def read(self, name: str) -> dict[str, Any]:
        """Read one file as plain YAML, without Hydra's defaults lists and interpolations."""
        return dict(yaml.safe_load((self.folder_of(name) / f"{name}.yaml").read_bytes()))

    def read_choice(self, choice: Override) -> dict[str, Any]:
        """Read the file that an override such as decode=beam names."""
        self.check_choice(choice)
        return self.read(f"{choice.key}/{choice.text}")


def _folder(entry: object) -> Path:
    text = str(entry)
    if text.startswith(_PACKAGE_PREFIX):
        try:
            path = Path(str(resources.files(text.removeprefix(_PACKAGE_PREFIX))))
        except ImportError as error:
            raise UserError(f"the settings in {text} cannot be imported ({error}). Install that package.") from None
    else:
        path = Path(text.removeprefix("file://")).expanduser()
    if not path.is_dir():
        raise UserError(f"--config-dir: {text} is not a folder")
    return path.resolve()
