"""Completes the values under `tuned`, through which a recipe gives each optimizer its learning rate and its caps."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf, open_dict

from asr.errors import UserError
from asr.progress import note
from asr.settings.catalogue import Catalogue

# The keys of the first release, with today's name of each. A file may set or refer to either.
NEW_NAMES = {"max_change": "max_change_lr", "max_change_decay": "max_change_weight_decay"}


class MergedFile(NamedTuple):
    """A YAML file that Hydra has merged, with the dotted key under which it has put the file's content."""

    path: Path
    package: str


class _Assignment(NamedTuple):
    file: Path
    key: str
    value: Any

    def __str__(self) -> str:
        return f"tuned.{self.key}={self.value}"


def complete_tuned(config: DictConfig, catalogue: Catalogue, merged_files: Callable[[], list[MergedFile]]) -> None:
    """Give `tuned` every key that asr's own files read, and make a key's old and new name stand for one value.

    `merged_files` lists the files in the order of their merging. It is called only if one of them uses an old name.
    """
    section = OmegaConf.select(config, "tuned")
    if section is not None and not isinstance(section, DictConfig):
        raise UserError(f"tuned is {section!r}, but must hold keys, such as tuned.adam: 3e-3")
    own = {} if section is None else _unresolved(section)
    # A recipe need not start from asr's base.yaml, and then lacks the keys that were added after it was written.
    tuned = _unresolved(OmegaConf.load(catalogue.folders[-1] / "base.yaml"))["tuned"] | own
    files = merged_files() if own.keys() & NEW_NAMES.keys() else []
    for old, new in NEW_NAMES.items():
        deciding = _deciding_name(old, new, files, catalogue) if old in own else new
        other = new if deciding == old else old
        if other not in tuned or not _refers_to(tuned[deciding], other):
            tuned[other] = f"${{tuned.{deciding}}}"
    if _old_name_decides_sgd(files) and not _refers_to(tuned["max_change"], "sgd"):
        tuned["sgd"] = "${tuned.max_change}"
    with open_dict(config):
        config.tuned = tuned


def _old_name_decides_sgd(files: list[MergedFile]) -> bool:
    """Return whether `max_change` is set in a later file than `sgd`. That old name stands for both learning rates."""
    for file in reversed(files):
        keys = _tuned_of(file).keys() & {"max_change", "sgd"}
        if keys:
            return "sgd" not in keys
    return False


def _deciding_name(old: str, new: str, files: list[MergedFile], catalogue: Catalogue) -> str:
    """Return the name that was set last, since a later file replaces an earlier one's value as for any other key."""
    assignments = [
        _Assignment(file.path, key, value)
        for file in files
        for key, value in _tuned_of(file).items()
        if key in (old, new)
    ]
    latest = {assignment.key: assignment for assignment in assignments}
    if latest.keys() != {old, new}:
        return old
    winner = assignments[-1]
    loser = latest[new if winner.key == old else old]
    if winner.value == loser.value or _refers_to(winner.value, loser.key) or _refers_to(loser.value, winner.key):
        return winner.key
    if winner.file == loser.file:
        raise UserError(
            f"{winner.file} sets both {loser} and {winner}, which are two names of one value. Keep only tuned.{new}."
        )
    if any(loser.file.is_relative_to(folder) for folder in catalogue.own_folders):
        note(f"{winner} in {winner.file} replaces {loser} in {loser.file}, since these are two names of one value")
    return winner.key


def _tuned_of(file: MergedFile) -> dict[str, Any]:
    content = _unresolved(OmegaConf.load(file.path))
    tuned = {"": content.get("tuned"), "tuned": content}.get(file.package)
    return tuned if isinstance(tuned, dict) else {}


def _refers_to(value: Any, key: str) -> bool:
    return isinstance(value, str) and f".{key}}}" in value


def _unresolved(config: Any) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(config, resolve=False)
    return values if isinstance(values, dict) else {}
