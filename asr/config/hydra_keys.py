"""Says which of Hydra's own settings, the keys under `hydra`, have an effect in asr."""

from asr.errors import UserError, suggestion
from asr.settings.overrides import key_of

MODE = "hydra.mode"
RUN_DIR = "hydra.run.dir"
SEARCH_PATH = "hydra.searchpath"
SWEEP_DIR = "hydra.sweep.dir"
FOLDER_KEYS = (RUN_DIR, SWEEP_DIR)

_OF_EVERY_RUN = (MODE, "hydra.job.name", "hydra.job.config")
_OF_SWEEPS = (SWEEP_DIR, "hydra/launcher", "hydra.launcher", "hydra/sweeper", "hydra.sweeper", "hydra.job.env_set")
# Scripts for Hydra programs often hold these. They ask for what asr does anyway.
_ALREADY_SO = (
    "hydra.job.chdir=false",
    "hydra.output_subdir=null",
    *(f"hydra/{log}_logging={off}" for log in ("job", "hydra") for off in ("none", "disabled")),
)


def is_for_hydra(override: str) -> bool:
    """Return whether an override concerns Hydra's own settings, and not those of a run."""
    return key_of(override).startswith(("hydra.", "hydra/"))


def is_for_sweeps(override: str) -> bool:
    """Return whether an override has an effect only with -m."""
    return _is_among(key_of(override), _OF_SWEEPS)


def check_hydra_override(override: str) -> None:
    """Refuse an override of Hydra's own settings that would have no effect."""
    key = key_of(override)
    if _is_among(key, _OF_EVERY_RUN + _OF_SWEEPS) or override.lstrip("+").lower() in _ALREADY_SO:
        return
    hint = suggestion(key, (RUN_DIR, SEARCH_PATH, *_OF_EVERY_RUN, *_OF_SWEEPS)) if not _is_hydras(key) else ""
    raise UserError(
        f"{key} is not used.{hint} Of Hydra's own settings, a run takes {RUN_DIR}, and a sweep takes {SWEEP_DIR}, "
        "hydra/launcher, hydra/sweeper and their keys."
    )


def _is_hydras(key: str) -> bool:
    """Return whether a key is one that Hydra has and asr does not use, so that it is no typing mistake."""
    return key in ("hydra.sweep.subdir", *map(key_of, _ALREADY_SO))


def _is_among(key: str, names: tuple[str, ...]) -> bool:
    return any(key == name or key.startswith((f"{name}.", f"{name}/")) for name in names)
