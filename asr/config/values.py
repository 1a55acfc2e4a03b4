"""Sets single keys in the merged files, and turns the result into plain values."""

import math
import re
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf

from asr.config.command import Command
from asr.config.files import hydra_resolver
from asr.config.hydra_keys import RUN_DIR
from asr.errors import SettingError, UserError
from asr.progress import warn
from asr.settings.keys import LR_SCALE, is_under
from asr.settings.overrides import Override, key_of

Tree = dict[str, Any]


def escaped(value: Any) -> Any:
    """Return a copy of plain data in which no "${" starts an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def apply_change(config: DictConfig, change: Override) -> None:
    """Set or remove one key of the merged files."""
    if is_under(change.key, "recipe") or is_under(change.key, "tuned"):
        raise UserError(
            f"there is no setting '{change.key}'. Name the recipe first, and set the learning rate with optim.lr."
        )
    if change.key == "hydra":
        raise UserError(f"{change} is not allowed: hydra is a section, so set a key such as {RUN_DIR}")
    if change.text is None:
        parent, _, name = change.key.rpartition(".")
        section = OmegaConf.select(config, parent) if parent else config
        if not isinstance(section, DictConfig) or name not in section:
            raise UserError(f"{change}: the recipe does not set that key, so there is nothing to remove")
        del section[name]
        return
    value = escaped(change.value()) if change.is_verbatim else change.value()
    try:
        OmegaConf.update(config, change.key, value, force_add=True)
    except (ValueError, TypeError, IndexError):
        raise UserError(f"there is no setting '{change.key}'. Give a list as a whole, such as [1,2].") from None


def resolved_values(config: DictConfig, command: Command) -> Tree:
    """Return the run's settings with all interpolations resolved, and with hydra.run.dir as `exp_dir`."""
    hydra = config.hydra
    if hydra.job.chdir or hydra.callbacks or not OmegaConf.is_missing(hydra.sweep, "subdir"):
        warn("hydra.job.chdir, hydra.sweep.subdir and hydra.callbacks have no effect, though a file sets one of them")
    apply_folders(config, command)
    with hydra_resolver(config):
        tree = job_values(config, resolve=True)
        if not OmegaConf.is_missing(hydra.run, "dir") and (command.names_run_dir or not tree.get("exp_dir")):
            tree["exp_dir"] = hydra.run.dir
    return tree


def apply_folders(config: DictConfig, command: Command) -> None:
    """Set hydra.run.dir and hydra.sweep.dir as the command says, and hydra.job.override_dirname, which they may use."""
    job = config.hydra.job
    job.override_dirname = escaped(_override_dirname(command, job.config.override_dirname))
    for folder in command.folders:
        OmegaConf.update(config, folder.key, folder.value() or MISSING)


def _override_dirname(command: Command, style: DictConfig) -> str:
    """Return the value of hydra.job.override_dirname. Hydra's own lacks the overrides that it was not given."""
    words = sorted(word for word in command.spelled if key_of(word) not in style.exclude_keys)
    return str(style.item_sep.join(words).replace("=", style.kv_sep))


def job_values(config: DictConfig, resolve: bool) -> Tree:
    """Return all settings but Hydra's own, as plain data."""
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values: Any = OmegaConf.to_container(job, resolve=resolve)
    return values


def scale_learning_rates(tree: Tree) -> None:
    """Multiply every learning rate by `optim.lr_scale`, and remove that key."""
    optim = tree.get("optim")
    if not isinstance(optim, dict):
        return
    scale = optim.pop("lr_scale", None)
    if scale is None:
        return
    if type(scale) not in (int, float) or not 0 < scale < math.inf:
        raise SettingError(LR_SCALE, scale, "a number above 0")
    if type(optim.get("lr")) not in (int, float):
        raise UserError(f"{LR_SCALE} multiplies optim.lr, which is not a number here. Set optim.lr.")
    groups = optim["groups"].values() if isinstance(optim.get("groups"), dict) else ()
    for section in optim, *groups:
        if isinstance(section, dict) and type(section.get("lr")) in (int, float):
            section["lr"] = float(f"{section['lr'] * scale:.12g}")
