"""Makes short names that tell systems apart."""

import re
from collections.abc import Sequence
from typing import Any

from asr.studies.groups import System, partition

_OVERRIDE = re.compile(r"[\w.]+=.+", re.DOTALL)
_NOT_IN_NAMES = ("seed=", "optim.lr=", "optim.lr_scale=", "id=")
_TRUNCATED_END = re.compile(r",[^,]*-[0-9a-f]{8}$")  # how a folder name ends if it was too long
_PREFERRED_KEYS = (
    "recipe",
    "optim._target_",
    "model._target_",
    "corpus._target_",
    "schedule._target_",
    "loss._target_",
)
_ABSENT = "(unset)"


def format_setting(value: Any) -> str:
    """Write a setting's value as it would be typed in an override."""
    if isinstance(value, tuple):
        return f"[{','.join(map(format_setting, value))}]"
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, bool):
        return "true" if value else "false"
    return "null" if value is None else str(value)


def differing_keys(systems: Sequence[System]) -> list[str]:
    """Return the keys whose values are not the same in all systems."""
    keys = sorted({key for system in systems for key in system.settings})
    return [key for key in keys if len({system.settings.get(key, _ABSENT) for system in systems}) > 1]


def label_systems(systems: Sequence[System]) -> None:
    """Set the label of every system and group.

    Folder names are tried first, because they hold the overrides that were typed, such as optim=sgd_clipped. If those
    do not tell the systems apart, the settings do.
    """
    labels = _from_folders(systems)
    if len(set(labels)) < len(labels):
        by_system = _from_settings(systems)
        labels = [" ".join(by_system[system]) for system in systems]
    for number, (system, label) in enumerate(zip(systems, labels, strict=True)):
        system.label = label if labels.count(label) == 1 else f"{label} ({labels[: number + 1].count(label)})"
        for group in system.groups:
            suffix = f" lr={format_setting(group.learning_rate)}" if len(system.groups) > 1 else ""
            group.label = system.label + suffix


def _from_folders(systems: Sequence[System]) -> list[str]:
    """Name each system by the overrides in its runs' folder names, without those that all systems share."""
    typed = []
    for system in systems:
        names = [re.split(r",(?=[\w.]+=)", _TRUNCATED_END.sub("", run.name)) for run in system.runs]
        if not all(_OVERRIDE.fullmatch(part) or part == "default" for name in names for part in name):
            return [str(each.settings.get("recipe", "all runs")) if len(systems) == 1 else "" for each in systems]
        parts = [
            part for part in names[0] if all(part in name for name in names) and not part.startswith(_NOT_IN_NAMES)
        ]
        typed.append(
            [format_setting(system.settings.get("recipe", "")), *(part for part in parts if part != "default")]
        )
    common = set(typed[0]).intersection(*typed) if len(typed) > 1 else {""}
    return [" ".join(part for part in parts if part not in common) or "default" for parts in typed]


def _from_settings(systems: Sequence[System]) -> dict[System, list[str]]:
    """Name each system by its settings.

    The systems are split by the most informative key, and each part is split again. A system's name lists the values
    that lead to it.
    """
    keys = differing_keys(systems)
    if not keys:
        return {system: [] for system in systems}

    def parts(key: str) -> dict[Any, list[System]]:
        return partition(systems, lambda system: system.settings.get(key, _ABSENT))

    def preference(key: str) -> tuple[int, bool, int, int]:
        position = _PREFERRED_KEYS.index(key) if key in _PREFERRED_KEYS else len(_PREFERRED_KEYS)
        return position, key != "folder", -len(parts(key)), len(key)

    key = min(keys, key=preference)
    names = {}
    for value, members in parts(key).items():
        text = format_setting(value).rpartition(".")[2] if key.endswith("._target_") else format_setting(value)
        own = [text if key in ("recipe", "folder") else f"{key.removesuffix('._target_')}={text}"]
        for system, rest in _from_settings(members).items():
            names[system] = rest if value == _ABSENT and rest else own + rest
    return names
