"""Reads Hydra's own settings for a sweep: its launcher, its sweeper and its folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from asr.config.command import Command
from asr.config.files import explaining_hydra_errors, hydra_resolver, merge_files
from asr.config.hydra_keys import is_for_hydra
from asr.config.quiet import without_messages
from asr.config.values import apply_change, apply_folders, job_values
from asr.settings.overrides import Override, is_swept, swept_values


@dataclass(frozen=True)
class SweepConfig:
    """What all runs of a sweep share. As in Hydra, the overrides with several values are left out of it.

    Attributes:
        command: The recipe with the overrides that have one value.
        config: Its settings as Hydra holds them: unresolved, and with Hydra's own settings under `hydra`.
    """

    command: Command
    config: DictConfig

    @classmethod
    def read(cls, recipe: str, overrides: Sequence[str], config_dirs: Sequence[str | Path]) -> "SweepConfig":
        command = Command.parse(recipe, [word for word in overrides if not varies(word)], config_dirs)
        with explaining_hydra_errors(command), without_messages():  # each run gives them for its own files
            config = merge_files(replace(command, choices=[*command.choices, *_first_choices(command, overrides)]))
            with open_dict(config):
                for change in command.changes:
                    if change.text is not None:  # a key that is to be removed may come with a swept file
                        apply_change(config, change)
                config.recipe = recipe
                apply_folders(config, command)
        return cls(command, config)

    @property
    def is_multirun(self) -> bool:
        """Whether hydra.mode asks for a sweep, as -m does."""
        return bool(self.config.hydra.mode == RunMode.MULTIRUN)

    @property
    def has_basic_launcher(self) -> bool:
        """Whether the runs go one by one in this process."""
        return str(self.config.hydra.launcher._target_).endswith(".BasicLauncher")

    @property
    def has_basic_sweeper(self) -> bool:
        """Whether there is a run for each combination of values. A sweeper plugin chooses its runs as it goes."""
        return str(self.config.hydra.sweeper._target_).endswith(".BasicSweeper")

    def folder(self, key: str) -> str | None:
        """Return the resolved value of a key that names a folder, or None if it is not set."""
        with explaining_hydra_errors(self.command), hydra_resolver(self.config):
            value = OmegaConf.select(self.config, key)
        return str(value) if value else None

    def folder_for_each_run(self) -> str | None:
        """Return `exp_dir` as a quoted value if it refers to other keys, which may differ between the runs."""
        text = str(job_values(self.config, resolve=False).get("exp_dir"))
        if "${" not in text or "${now:" in text:
            return None
        return QuotedString(text, Quote.single).with_quotes()

    def mapping(self, key: str) -> dict[str, str]:
        """Return the resolved entries of a key such as hydra.sweeper.params."""
        with explaining_hydra_errors(self.command), hydra_resolver(self.config):
            entries = OmegaConf.select(self.config, key) or {}
            return {str(name): str(value) for name, value in entries.items()}


def _first_choices(command: Command, overrides: Sequence[str]) -> list[Override]:
    """Return the first file of each swept group. A recipe that leaves a group open cannot be merged without one."""
    catalogue = command.catalogue
    swept = [Override.parse(word) for word in overrides if varies(word)]
    choices = [swept_values(each, catalogue.options)[0] for each in swept if each.key in catalogue.groups]
    for choice in choices:
        catalogue.check_choice(choice)
    return choices


def varies(override: str) -> bool:
    """Return whether an override gives the runs of a sweep different values."""
    return not is_for_hydra(override) and is_swept(Override.parse(override))
