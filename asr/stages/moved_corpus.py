"""Finds the folder that a run was given under another path to its data.

A default folder is named after the overrides, and those may hold paths. The same command must find the same folder
when a path is spelled in another way, or when the data has moved.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from asr.errors import UserError
from asr.runs import RunFolder, changes, naming
from asr.settings import Settings, flatten
from asr.settings.keys import PLACE_KEYS, with_values
from asr.stages import prepare, sounds
from asr.stages.context import Context
from asr.stages.same_data import check_same_data

_WHERE_TO_READ = ("cache_dir", "corpus.root", "corpus.test")


def folder_name(overrides: Mapping[str, object], tree: Mapping[str, Any]) -> str:
    """Return the name of a run's folder: the one that it has already, if any, or else that of its tidied overrides.

    Args:
        overrides: The value of each key and group that the command names.
        tree: The command's settings. Their `exp_dir`, if any, is taken for the folder above the runs of a sweep.
    """
    as_typed = naming.folder_name(overrides)
    tidy = naming.folder_name(naming.with_tidy_paths(overrides))
    typed_places = {key: overrides[key] for key in PLACE_KEYS if key in overrides}
    if as_typed == tidy and not typed_places:
        return tidy
    parent = Path(str(tree.get("exp_dir") or naming.recipe_folder(tree["recipe"]))).expanduser()
    for name in as_typed, tidy:
        if naming.folder_in(parent, name).exists():
            return name
    name = tidy
    for run in RunFolder(parent / tidy).neighbours():
        try:
            first_places = {key: value for key, value in changes.first_places(run).items() if key in typed_places}
        except UserError:
            continue  # that run's own command will tell of its damaged records
        first_overrides = {**overrides, **first_places}
        for spelling in first_overrides, naming.with_tidy_paths(first_overrides):
            earlier_name = naming.folder_name(spelling)
            if naming.folder_in(parent, earlier_name) == run.path and _holds_same_data(run, typed_places, tree):
                return earlier_name
        if typed_places and first_places == typed_places and "first_places" not in run.read_info():
            name = as_typed  # the first release did not tidy paths, and its sweeps derive further names from this one
    return name


def _holds_same_data(run: RunFolder, typed_places: Mapping[str, object], tree: Mapping[str, Any]) -> bool:
    """Return whether the paths lead to the data of a run: to the same files, or to its content if those are gone."""
    stored = run.read_config()
    before = changes.places(stored)
    moved = [key for key, path in typed_places.items() if not changes.is_same_path(before.get(key), path)]
    if not moved:
        return True
    if not run.can_resume() or any(os.path.exists(os.path.expanduser(str(before.get(key)))) for key in moved):
        return False
    now = flatten(tree)
    new_places = {**typed_places, **{key: now[key] for key in _WHERE_TO_READ if key in now}}
    try:
        settings = Settings.parse(with_values(stored, new_places))
        if not all(changes.may_be_a_move(settings, key, changes.Change(before[key], now[key])) for key in moved):
            return False
        context = Context(settings, run, settings.cache_path, torch.device("cpu"))
        prepare.run(context)  # the command needs these manifests in any case, and finds them in the cache
        sounds.fill(context)
        check_same_data(context)
    except UserError:
        return False
    return True
