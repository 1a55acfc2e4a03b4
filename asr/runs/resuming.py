"""Applies the rule that a run keeps the training settings that it started with.

A recipe's or a class's default may have changed since a run started. The run's old command still resumes it: every
training setting that the command does not spell out is taken from the run's folder.
"""

from collections.abc import Collection
from typing import Any

from asr.errors import UserError
from asr.runs.folder import RunFolder
from asr.settings.keys import affects_training

Tree = dict[str, Any]


def started_config(folder: RunFolder) -> Tree | None:
    """Return the settings with which training has started in a folder, or None if it has not."""
    try:
        return folder.read_config() if folder.has_started() else None
    except (UserError, OSError):
        return None  # claiming the folder will say what is wrong with it


def with_started_values(now: Tree, started: Tree, typed: Collection[str], prefix: str = "") -> Tree:
    """Return the settings `now`, with each training setting replaced by the one that the run started with.

    Args:
        now: The settings that the command would give a new run.
        started: The settings in the run's folder.
        typed: The keys and sections that the command spells out. They stay as they are `now`, so that claiming the
            folder refuses them if they differ.
        prefix: The dotted name of the section that both trees stand for, if they are not the whole settings.
    """
    merged = {}
    for name in now | started:
        key = f"{prefix}{name}"
        if key in typed or not affects_training(key):
            if name in now:
                merged[name] = now[name]
        elif isinstance(now.get(name), dict) and isinstance(started.get(name, {}), dict):
            section = with_started_values(now[name], started.get(name, {}), typed, f"{key}.")
            if section or name in started:
                merged[name] = section
        elif name in started:
            merged[name] = started[name]
        # A key that the run lacks is left out. It then takes its class's default, and not a newer recipe's value.
    return merged
