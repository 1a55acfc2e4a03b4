"""Turns overrides with several values into the settings and the folder of each run."""

import contextlib
import io
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

from asr.compose import compose, folder_name
from asr.errors import UserError
from asr.progress import bar, note
from asr.runs import RunFolder, naming
from asr.settings import Settings, affects_training
from asr.settings.catalogue import Catalogue
from asr.settings.overrides import MOST_SWEPT_VALUES, Override, key_of, swept_values


def alternatives(override: str, config_dirs: Sequence[str] = ()) -> list[str]:
    """Return one override for each of the values that `override` lists."""
    values = swept_values(Override.parse(override), lambda group: Catalogue(config_dirs).options(group))
    return [str(value) for value in values]


def plan(recipe: str, overrides: Sequence[str], config_dirs: Sequence[str] = ()) -> list[Settings]:
    """Return the checked settings of every run of a sweep. The last override changes fastest, as in Hydra."""
    axes = {key_of(override): alternatives(override, config_dirs) for override in overrides}
    combinations = list(itertools.islice(itertools.product(*axes.values()), MOST_SWEPT_VALUES + 1))
    if len(combinations) > MOST_SWEPT_VALUES:
        raise UserError(f"this sweep has over {MOST_SWEPT_VALUES} runs. Sweep fewer values.")
    swept_keys = {key for key, axis in axes.items() if len(set(axis)) > 1}
    runs: dict[str, Settings] = {}
    for settings in settings_of_runs(recipe, combinations, config_dirs, swept_keys):
        runs.setdefault(naming.identity(str(settings.exp_dir)), settings)
    return list(runs.values())


def settings_of_runs(
    recipe: str, combinations: Sequence[Sequence[str]], config_dirs: Sequence[str], swept_keys: Collection[str]
) -> list[Settings]:
    """Return the checked settings for each combination of overrides, in the folder that a sweep gives it."""
    runs = []
    messages = io.StringIO()
    for words in bar("checking settings", len(combinations), "run", iterable=combinations, delay=3):
        try:
            with contextlib.redirect_stderr(messages):
                runs.append(_settings_of_run(recipe, words, config_dirs, swept_keys))
        except UserError as error:
            own = " ".join(word for word in words if key_of(word) in swept_keys)
            raise UserError(f"{error} (In the run {own}; none was started.)" if own else str(error)) from None
    for line in dict.fromkeys(messages.getvalue().splitlines()):  # most are the same for every run
        note(line)
    not_training = sorted(key for key in swept_keys if not affects_training(key))
    if not_training:
        note(f"each value of {', '.join(not_training)} gets its own folder, and so its own training")
    if any(key.partition(".")[0] in ("decode", "lm") for key in not_training):
        note("asr eval -m decodes one trained run with each value instead")
    return runs


def _settings_of_run(
    recipe: str, words: Sequence[str], config_dirs: Sequence[str], swept_keys: Collection[str]
) -> Settings:
    settings = compose(recipe, words, config_dirs)
    single = Path(str(settings.exp_dir))
    if single.parent != Path("exp", recipe) or any(key_of(word) == "exp_dir" for word in words):
        # In a sweep, exp_dir is the folder above the runs.
        single /= naming.default_folder(recipe, folder_name(recipe, words, config_dirs)).name
    folder = naming.swept_folder(single, {key_of(word): word for word in words if key_of(word) in swept_keys})
    # The settings of a run that has started come from its own folder, and from no other.
    either_has_started = RunFolder(folder.expanduser()).has_started() or RunFolder.of(settings).has_started()
    if str(folder) != settings.exp_dir and either_has_started:
        return compose(recipe, [*words, f"exp_dir={folder}"], config_dirs)
    return settings.in_folder(folder)
