"""Lists the recipes and the groups' choices, in conf/, in recipes/ and in a user's own folders.

Help and shell completion use this, so it imports neither torch nor Hydra.
"""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from asr.errors import UserError

EXPERIMENT = "experiment"

_PACKAGE_PREFIX = "pkg://"
# These groups are newer than the first release, in which a user could keep recipes in folders of the same names.
_GROUPS_THAT_MAY_HOLD_RECIPES = ("encoder", "kernels")
_RECIPE_HEADER = re.compile(rb"^\s*#\s*@package:?\s+_global_\s*$", re.MULTILINE)


class ConfigFiles:
    """The YAML files that a command can name.

    Args:
        config_dirs: A user's own folders, or packages as pkg://NAME. Their files come before those of asr.

    Attributes:
        folders: All folders, in the order in which they are searched.
        own_folders: The user's own among them.
        groups: The choices of each group that fills one section of the settings. These are subfolders of conf/.
        experiments: The files under experiment/, which are merged on top of a recipe.
        recipes: The names of all other YAML files, but for those at the top of conf/.
    """

    def __init__(self, config_dirs: Sequence[object] = ()) -> None:
        conf = _folder("pkg://asr.conf")
        self.own_folders = [_folder(entry) for entry in config_dirs]
        self.folders = [*self.own_folders, _folder("pkg://asr.recipes"), conf]
        group_names = sorted({path.parent.name for path in conf.glob("*/*.yaml")} - {EXPERIMENT})
        self.groups: dict[str, list[str]] = {name: [] for name in group_names}
        self.experiments = _names_under([folder / EXPERIMENT for folder in self.folders])
        self.recipes: list[str] = []
        names = {f"{path.parent.name}/{path.stem}" for folder in self.folders for path in folder.glob("*/*.yaml")}
        names |= {path.stem for folder in self.folders[:-1] for path in folder.glob("*.yaml") if path.stem != "base"}
        for name in sorted(names):
            group, _, choice = name.partition("/")
            if choice and group in self.groups and not self._is_recipe_in_group(group, choice):
                self.groups[group].append(choice)
            elif not (choice and group == EXPERIMENT):
                self.recipes.append(name)

    def _is_recipe_in_group(self, group: str, choice: str) -> bool:
        if group not in _GROUPS_THAT_MAY_HOLD_RECIPES:
            return False
        name = f"{group}/{choice}"
        content = (self.folder_of(name) / f"{name}.yaml").read_bytes()
        return _RECIPE_HEADER.search(content) is not None

    def options(self, group: str) -> list[str]:
        """Return the files that GROUP=NAME can name. Any subfolder of a user's own folder can serve as a group."""
        if group in self.groups:
            return self.groups[group]
        if group == EXPERIMENT:
            return self.experiments
        return _names_under([folder / group for folder in self.own_folders]) if group.isidentifier() else []

    def folder_of(self, name: str) -> Path:
        """Return the first folder that holds the file `name`, such as "an4/rnnt" or "optim/lamb"."""
        return next(folder for folder in self.folders if (folder / f"{name}.yaml").exists())


def _names_under(folders: Sequence[Path]) -> list[str]:
    paths = {path.relative_to(folder) for folder in folders for path in folder.rglob("*.yaml")}
    return sorted(path.with_suffix("").as_posix() for path in paths)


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
