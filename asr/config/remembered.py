"""Finds the run that a command without a recipe goes on with."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr.config.hydra_keys import RUN_DIR, is_for_hydra
from asr.errors import UserError
from asr.runs import RunFolder
from asr.runs.claim import refuse_imported
from asr.runs.own_code import refuse_own_commands
from asr.settings.keys import LR_SCALE, affects_training, flatten
from asr.settings.overrides import key_of, parse_overrides
from asr.settings.sections import SECTIONS

_ALLOW_COMMANDS = "corpus.allow_commands"
_LEARNING_RATE = re.compile(r"optim(\.groups\.\w+)?\.lr|optim\.groups(\.\w+)?")  # or a section that holds one


@dataclass(frozen=True)
class RememberedRun:
    """What a run's folder remembers.

    Attributes:
        folder: The run's folder.
        recipe: The name of the recipe that it was made from, which need not exist any more.
        values: The value of every key, as the last command in that folder had it.
        overrides: The overrides that it started with. The first release did not record them.
    """

    folder: RunFolder
    recipe: str
    values: dict[str, Any]
    overrides: list[str]

    def news_among(self, overrides: Sequence[str]) -> list[str]:
        """Leave out the overrides whose effect the run's values hold already, and which must not act twice."""
        words = list(map(str, parse_overrides(overrides)))
        recorded = {word.lstrip("+") for word in self.overrides}
        added = {key_of(word) for word in self.overrides if word.startswith("+")}

        def is_training_file(key: str) -> bool:
            return key in added or (key in SECTIONS and affects_training(key))

        applied = {word for word in words if word in recorded and is_training_file(key_of(word))}
        # A run that already has this search keeps its own keys for it, as in `asr eval`.
        applied.add(f"decode={flatten(self.values).get('decode.method')}")
        # Only the products of the factor and the learning rates are stored, so they are left out only together.
        factors = {word for word in words if key_of(word) == LR_SCALE or _LEARNING_RATE.fullmatch(key_of(word))}
        if LR_SCALE in map(key_of, words) and factors <= recorded:
            applied |= factors
        return [word for word in words if word not in applied]


def named_folder(overrides: Sequence[str]) -> RunFolder | None:
    """Return the folder that exp_dir or hydra.run.dir names on the command line, if one of them does."""
    for override in parse_overrides(word for word in overrides if key_of(word) in ("exp_dir", RUN_DIR)):
        path = override.value()
        if isinstance(path, str):
            return RunFolder(Path(path).expanduser())
    return None


def remembered_run(overrides: Sequence[str]) -> RememberedRun | None:
    """Return the run in the folder that the overrides name, or None if they name none or it holds no run."""
    folder = named_folder(overrides)
    if folder is None or not folder.info.is_file():
        return None
    if not folder.config.exists() and not folder.has_started():
        return None
    refuse_imported(folder)
    values = folder.read_config()
    recipe = values.get("recipe")
    if not isinstance(recipe, str):
        raise UserError(f"{folder.config} does not hold the settings of a run. Restore it, or set another exp_dir.")
    if not any(key_of(word) == _ALLOW_COMMANDS for word in overrides):
        refuse_own_commands(values, folder.whole_run())
    recorded = [word for word in folder.read_overrides() if isinstance(word, str) and not is_for_hydra(word)]
    return RememberedRun(folder, recipe, values, recorded)
