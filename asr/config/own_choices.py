"""Finds what a user's own files have chosen, which the merged settings do not tell from the values of asr's files."""

from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf

from asr.config.command import Command
from asr.config.files import list_merged_files
from asr.config.values import Tree
from asr.settings.keys import LITTLE_DATA, flatten


def chosen_in_own_files(command: Command) -> set[str]:
    """Return the keys that a user's own files set, and the groups in which they choose a file.

    These are all files but those in asr's conf/, and but a recipe that leaves `train.little_data` to the data. Its
    values are the ones that those rules replace, also in a user's copy of it.
    """
    catalogue = command.catalogue
    if not catalogue.own_folders and _is_automatic(catalogue.read(command.recipe)):
        return set()  # which spares Hydra a second look at the files
    names: set[str] = set()
    for file in list_merged_files(command):
        content: Any = OmegaConf.to_container(OmegaConf.load(file.path), resolve=False)
        if not file.path.is_relative_to(catalogue.folders[-1]) and not _is_automatic(content):
            names.update(_names_in(content, file.package))
    return names


def _is_automatic(content: Tree) -> bool:
    return flatten(content).get(LITTLE_DATA) == "auto"


def _names_in(content: Tree, package: str) -> Iterator[str]:
    for entry in content.get("defaults") or ():
        if isinstance(entry, dict):  # such as {"override /optim": "adam"}
            yield from (group.split()[-1].removeprefix("/") for group in entry)
    yield from flatten(content, f"{package}." if package else "")
