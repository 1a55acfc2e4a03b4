"""Has Hydra merge the files that a command names: its recipe, its choices and its experiment."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asr.config.command import Command, added_files
from asr.config.hydra_keys import SEARCH_PATH
from asr.config.tuned import MergedFile, complete_tuned
from asr.errors import UserError
from asr.settings.overrides import Override

_RECIPE_WITH_ADDITIONS = "recipe_with_additions"
# asr names a run's folder and writes its log by itself. Without hydra/output, the two folders stay unset.
_LEFT_TO_ASR = ("~hydra/output", "hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null")
_PLUGIN_PACKAGES = {
    "launcher": {"joblib": "hydra-joblib-launcher", "submitit": "hydra-submitit-launcher"},
    "sweeper": {"optuna": "hydra-optuna-sweeper"},
}


def merge_files(command: Command) -> DictConfig:
    """Return the merged files, with Hydra's own settings under `hydra`. The command's changes are not applied."""
    with hydra_request(command) as (primary, overrides):
        config = hydra.compose(primary, overrides, return_hydra_config=True)
        if not command.remembered:
            complete_tuned(config, command.catalogue, partial(_merged_files, command, primary, overrides))
    config.hydra.job.config_name = command.recipe
    return config


def list_merged_files(command: Command) -> list[MergedFile]:
    """Return the YAML files of a command, in the order in which Hydra merges them."""
    with hydra_request(command) as (primary, overrides):
        return _merged_files(command, primary, overrides)


def _merged_files(command: Command, primary: str | None, overrides: list[str]) -> list[MergedFile]:
    """Do the work of `list_merged_files`, where Hydra is already set up for the command."""
    defaults = GlobalHydra.instance().config_loader().compute_defaults_list(primary, overrides, RunMode.RUN).defaults
    files = []
    for entry in defaults:
        name = f"{entry.config_path.strip('/').removesuffix('.yaml')}.yaml"
        paths = [folder / name for folder in command.catalogue.folders if (folder / name).is_file()]
        files += [MergedFile(path.resolve(), entry.package) for path in paths[:1]]
    return files


@contextmanager
def hydra_request(command: Command) -> Iterator[tuple[str | None, list[str]]]:
    """Set Hydra up for a command, and yield the primary file and the overrides that Hydra is to be given.

    A command that goes on with a stored run has no primary file. Hydra then reads only the files that it chooses.
    """
    catalogue = command.catalogue
    folders = ",".join(QuotedString(f"file://{folder}", Quote.single).with_quotes() for folder in catalogue.folders)
    overrides = [f"{SEARCH_PATH}=[{folders}]", *_LEFT_TO_ASR, *command.hydra_overrides]
    if command.remembered:
        home = catalogue.folders[0]
        primary = None
        overrides += [f"+{choice}" for choice in command.choices]
    else:
        home = catalogue.folder_of(command.recipe)
        primary = _store_primary(command) if command.additions else command.recipe
        overrides += map(str, command.choices)
    with hydra.initialize_config_dir(str(home), job_name="asr", version_base="1.3"):
        yield primary, overrides


def _store_primary(command: Command) -> str:
    """Give Hydra a primary file that lists the recipe and then the additions, and return its name.

    With the recipe itself as the primary file, its `override /model: ...` would win over that of an experiment.
    """
    defaults: list[object] = [f"/{command.recipe}"]
    for addition in command.additions:
        names = added_files(addition)
        defaults.append({addition.key: names[0] if len(names) == 1 else names})
    ConfigStore.instance().store(_RECIPE_WITH_ADDITIONS, {"defaults": defaults})
    return _RECIPE_WITH_ADDITIONS


@contextmanager
def hydra_resolver(config: DictConfig) -> Iterator[None]:
    """Let interpolations such as ${hydra:runtime.cwd} be resolved within this block."""
    current = HydraConfig.instance()
    earlier = current.cfg
    current.set_config(config)
    OmegaConf.set_readonly(config.hydra, False)
    try:
        yield
    finally:
        current.cfg = earlier


@contextmanager
def explaining_hydra_errors(command: Command) -> Iterator[None]:
    """Turn an error of Hydra, OmegaConf or YAML into one line for the user."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        reason = " ".join(str(error).split("\n\n")[0].split()) or " ".join(str(error.__cause__).split())
        reason = _missing_plugin(reason) or reason
        for addition in command.additions:
            if f"@{addition.key}." in reason:  # Hydra has looked for the file's groups under the file's own package
                raise missing_header(addition) from None
        raise UserError(f"the settings of '{command.recipe}' cannot be put together: {reason}") from None
    except UnicodeDecodeError as error:
        folders = ", ".join(map(str, command.catalogue.own_folders))
        raise UserError(f"a YAML file in {folders} cannot be read ({error}). Save it as UTF-8.") from None


def missing_header(addition: Override) -> UserError:
    """Return the error for an added file that does not say that its keys belong at the top of the settings."""
    return UserError(
        f"+{addition} puts its keys under '{addition.key}', which is no section of the settings. "
        "Make '# @package _global_' the first line of its file, and save it as UTF-8 without a byte order mark."
    )


def _missing_plugin(reason: str) -> str | None:
    """Return the cure if Hydra's error is that a launcher or a sweeper is not installed."""
    for kind, packages in _PLUGIN_PACKAGES.items():
        if f"Could not find 'hydra/{kind}/" in reason and f"'hydra/{kind}/sampler" not in reason:
            missing = reason.partition("Could not find ")[2]
            names = [package for name, package in packages.items() if name in missing] or packages.values()
            return f"there is no such {kind} as {missing}. Check its name, or pip install {' or '.join(names)}."
    return None
