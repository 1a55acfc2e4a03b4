"""Knows the few training settings that may change after a run has started: its length, and where its data lies.

Claiming a folder cannot tell whether such a change is sound, since that takes the data. So config.yaml keeps the old
value until a stage has checked the change and adopts it. A command that fails or is killed before that changes nothing.
"""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from asr.runs.folder import RunFolder
from asr.settings import Settings, flatten
from asr.settings.keys import CORPUS_PLACE_KEYS, LENGTH_KEYS, PLACE_KEYS, as_override
from asr.settings.overrides import key_of

KEEP_CHECKPOINTS = "train.keep_checkpoints"
_NAMES_OF_NO_FILE = ("held-out", "auto", "letters", "words")


class Change(NamedTuple):
    """The value of a key in a run's folder, and the other one that a command gives it."""

    before: Any
    now: Any


def pending(folder: RunFolder, settings: Settings, keys: Iterable[str]) -> dict[str, Change]:
    """Return those of `keys` in which the settings differ from the run's config.yaml."""
    before = flatten(folder.read_config())
    now = flatten(settings.values)
    return {key: Change(before.get(key), now[key]) for key in keys if before.get(key) != now[key]}


def adopt(folder: RunFolder, changes: Mapping[str, Change]) -> None:
    """Make the new values the run's own, as if its first command had spelled them out."""
    if not changes:
        return
    info = folder.read_info()
    if changes.keys() & PLACE_KEYS:
        info["first_places"] = first_places(folder)
    if "overrides" in info:
        unchanged = [override for override in info["overrides"] if key_of(override) not in changes]
        info["overrides"] = [*unchanged, *(_as_typed(key, change.now) for key, change in changes.items())]
    folder.write_info(**info)
    folder.update_config({key: change.now for key, change in changes.items()})


def _as_typed(key: str, value: object) -> str:
    """Return the override that sets a value. A command line takes paths as they are, without quotes."""
    return f"{key}={value}" if key in PLACE_KEYS else as_override(key, value)


def places(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of the keys that may say where the data lies, by dotted key."""
    flat = flatten(values)
    return {key: flat[key] for key in PLACE_KEYS if key in flat}


def first_places(folder: RunFolder) -> dict[str, Any]:
    """Return where the run's first command found its data. A default folder is named after these paths."""
    return dict(folder.read_info().get("first_places") or places(folder.read_config()))


def may_be_a_move(settings: Settings, key: str, change: Change) -> bool:
    """Return whether a change replaces one path to the run's data by another."""
    if key not in PLACE_KEYS or (key in CORPUS_PLACE_KEYS and not settings.corpus.names_its_files):
        return False
    return all(isinstance(value, str) and value not in _NAMES_OF_NO_FILE for value in change)


def may_be_an_extension(settings: Settings, changes: Mapping[str, Change]) -> bool:
    """Return whether the command spells out each change of the run's length, and raises one of its limits."""
    of_length = {key: changes[key] for key in LENGTH_KEYS if key in changes}
    if not all(spells_out(settings, [key]) for key in of_length):
        return False
    return any((now or math.inf) > (before or math.inf) for before, now in of_length.values())


def spells_out(settings: Settings, keys: Iterable[str]) -> bool:
    """Return whether the command has an override for any of these keys."""
    return not set(map(key_of, settings.overrides)).isdisjoint(keys)


def is_same_path(one: object, other: object) -> bool:
    """Return whether two texts are spellings of one path, which need not exist."""
    if not isinstance(one, str) or not isinstance(other, str):
        return False
    return os.path.realpath(os.path.expanduser(one)) == os.path.realpath(os.path.expanduser(other))
