"""Lets a sweeper plugin, such as Optuna's, choose the runs of a sweep so as to minimise the error rate on dev."""

import math
from collections.abc import Sequence
from unittest import mock

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig, OmegaConf, open_dict

from asr.config.sweep_config import SweepConfig, varies
from asr.errors import UserError
from asr.files import make_folder
from asr.progress import note
from asr.runs import RunFolder, naming
from asr.settings import Settings
from asr.settings.overrides import key_of
from asr.sweep.batches import Batches
from asr.sweep.grid import settings_of_runs
from asr.sweep.jobs import Outcome
from asr.sweep.messages import SharedMessages
from asr.sweep.plugins import plugin_setup
from asr.sweep.table import Ended, dev_error_rate, report

_STORAGE_PACKAGES = "'sqlalchemy<2' 'alembic<1.14'"


class _TrialFailed(Exception):
    """A run that the sweeper asked for has ended with an error."""


class _Trials(Launcher):
    """Is the sweeper's launcher. It does each trial as a run of a sweep, and returns its error rate on dev.

    Attributes:
        ended: The runs so far, by their folders. A sweeper may ask for the same run several times.
    """

    def __init__(self, recipe: str, fixed: Sequence[str], config_dirs: Sequence[str], batches: Batches) -> None:
        self.ended: dict[str, Ended] = {}
        self._recipe = recipe
        self._fixed = fixed
        self._config_dirs = config_dirs
        self._batches = batches
        self._messages = SharedMessages()

    def setup(self, **_: object) -> None:
        """Do nothing, since the constructor has been given all that is needed."""

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        swept_keys = {key_of(word) for words in job_overrides for word in words}
        if not swept_keys:
            raise UserError(
                "the sweeper has nothing to search. Give a key several values, as in 'optim.lr=interval(0.001,0.01)'."
            )
        for number, words in enumerate(job_overrides, initial_job_idx + 1):
            note(f"trial {number}: {' '.join(words)}")
        combinations = [[*self._fixed, *words] for words in job_overrides]
        with self._messages.left_out():
            runs = settings_of_runs(self._recipe, combinations, self._config_dirs, swept_keys)
        names = [naming.identity(str(settings.exp_dir)) for settings in runs]
        new = {name: settings for name, settings in zip(names, runs, strict=True) if name not in self.ended}
        if new:
            outcomes = self._batches.do(list(new.values()))
            self.ended |= zip(new, zip(new.values(), outcomes, strict=True), strict=True)
        return [self._answer(words, *self.ended[name]) for words, name in zip(job_overrides, names, strict=True)]

    def _answer(self, overrides: Sequence[str], settings: Settings, outcome: Outcome) -> JobReturn:
        answer = JobReturn(overrides=list(overrides), working_dir=str(RunFolder.of(settings).path))
        # A search over learning rates is bound to try some that are too high, and must learn to avoid them.
        has_diverged = outcome.status == "diverged"
        error_rate = math.inf if has_diverged else dev_error_rate(settings, outcome, settings.decode.choose_by)
        answer.status = JobStatus.FAILED if error_rate is None else JobStatus.COMPLETED
        answer.return_value = _TrialFailed(outcome.message) if error_rate is None else error_rate
        return answer


def search(shared: SweepConfig, overrides: Sequence[str], config_dirs: Sequence[str], batches: Batches) -> int:
    """Do the runs that the sweeper asks for, print a table of them, and return the exit status."""
    fixed = [word for word in overrides if not varies(word)]
    trials = _Trials(shared.command.recipe, fixed, config_dirs, batches)
    config, context = plugin_setup(shared, batches.root)
    _check_minimises(config)
    _leave_out_of_params(config, {key_of(word) for word in overrides})
    plugins = Plugins.instance()
    has_finished = False
    try:
        # A sweeper makes its launcher itself, and Hydra lets it make only classes of the package hydra_plugins.
        with mock.patch.object(plugins, "instantiate_launcher", return_value=trials):
            sweeper: Sweeper = plugins.instantiate_sweeper(hydra_context=context, task_function=_unused, config=config)
        make_folder(batches.root, "exp_dir")
        sweeper.sweep([word for word in overrides if varies(word)])
        has_finished = True
    except _TrialFailed:
        note("the search has stopped, because a trial failed")
    except (UserError, OSError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        if OmegaConf.select(config, "hydra.sweeper.storage") and not trials.ended:
            reason += f". For hydra.sweeper.storage, Optuna 2 needs: pip install {_STORAGE_PACKAGES}"
        raise UserError(f"the sweeper has stopped: {reason}") from None
    finally:
        if trials.ended:
            report(list(trials.ended.values()), batches.root)
    return 0 if has_finished and any(outcome.is_good for _, outcome in trials.ended.values()) else 1


def _unused(config: DictConfig) -> None:
    raise UserError("this sweeper starts its runs without a launcher of Hydra's, so asr cannot use it")


def _check_minimises(config: DictConfig) -> None:
    direction = OmegaConf.select(config, "hydra.sweeper.direction", default="minimize")
    if getattr(direction, "name", direction) != "minimize":
        raise UserError(
            f"hydra.sweeper.direction={direction} is not allowed: a trial gives one number, its error rate on dev, "
            "so the direction must be minimize"
        )


def _leave_out_of_params(config: DictConfig, keys: set[str]) -> None:
    """Let the command line win over hydra.sweeper.params, as in Hydra."""
    params = OmegaConf.select(config, "hydra.sweeper.params")
    if params:
        with open_dict(params):
            for name in [name for name in params if key_of(name) in keys]:
                del params[name]
