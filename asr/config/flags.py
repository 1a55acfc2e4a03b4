"""Prints what Hydra's flags --cfg and --info ask for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import yaml
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from asr.config.command import Command
from asr.config.files import explaining_hydra_errors, hydra_request, hydra_resolver
from asr.config.tree import Merged
from asr.config.values import Tree
from asr.errors import UserError, suggestion
from asr.settings import flatten

# Hydra's own `config` would print the merged files without the single keys that the command changes.
_PARTS_OF_CONFIG = ("searchpath", "defaults-tree", "defaults")
_PARTS = {"config": _PARTS_OF_CONFIG, "all": ("plugins", *_PARTS_OF_CONFIG)}
_TEXTS_OF_HELP = ("help", "hydra_help")


def hydra_values(command: Command, config: DictConfig, resolve: bool) -> Tree:
    """Return Hydra's own settings as plain data, under the key `hydra`."""
    with explaining_hydra_errors(command), hydra_resolver(config):
        keys = [str(key) for key in config.hydra if key not in _TEXTS_OF_HELP]
        values: Any = OmegaConf.to_container(config.hydra, resolve=resolve, enum_to_str=True)
    return {"hydra": {key: values[key] for key in keys}}


def as_yaml(values: Tree, package: str | None = None) -> str:
    """Return settings as YAML. With `package`, which is a section or a dotted key, return only that part."""
    part: Any = values
    if package in (None, "_global_"):
        return _dump(part)
    for name in str(package).split("."):
        if not isinstance(part, dict) or name not in part:
            hint = suggestion(str(package), [*values, *flatten(values)])
            raise UserError(f"--package: there is no section or key '{package}'.{hint}")
        part = part[name]
    return f"# @package {package}\n{_dump(part)}" if isinstance(part, dict) else _dump(part).removesuffix("...\n")


def _dump(values: object) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def print_info(merged: Merged, topic: str) -> None:
    """Print where the settings of a command come from, in Hydra's own tables."""
    command = merged.command
    if merged.head:
        command = replace(command, choices=[*command.choices, merged.head])
    for part in _PARTS.get(topic, (topic,)):
        with explaining_hydra_errors(command), hydra_request(command) as (primary, overrides), _keeping_root_logger():
            hydra = GlobalHydra.instance().hydra
            assert hydra is not None
            hydra.show_info(part, primary, overrides)
    if topic in _PARTS:
        print(f"\nConfig\n******\n{as_yaml(merged.tree)}", end="")


@contextmanager
def _keeping_root_logger() -> Iterator[None]:
    """Undo Hydra's change to the root logger, through which it prints its tables."""
    root = logging.getLogger()
    handlers = list(root.handlers)
    level = root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
