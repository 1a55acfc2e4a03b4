"""Starts the runs of a sweep side by side, through one of Hydra's launchers.

Hydra sees only the numbers of the jobs. Their settings are put together beforehand, and travel with the task.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import hydra
import yaml
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from asr.errors import UserError
from asr.progress import note
from asr.runs import RunFolder
from asr.settings import Settings
from asr.sweep.jobs import Outcome, attempt, earlier_outcome

_PACKAGES = {"joblib": "hydra-joblib-launcher", "submitit": "hydra-submitit-launcher"}
_QUIET = ("hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=.")


@dataclass(frozen=True)
class _Task:
    """The function that Hydra calls in each job. It holds every run's settings, as YAML, and its overrides."""

    configs: list[str]
    overrides: list[tuple[str, ...]]
    first: str
    last: str

    def __call__(self, job: DictConfig) -> Outcome:
        settings = Settings.parse(yaml.safe_load(self.configs[job.number]))
        settings = replace(settings, overrides=self.overrides[job.number])
        folder = RunFolder.of(settings)
        note(f"started; progress in {folder.sweep_log}")
        with (
            folder.open_sweep_log() as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            outcome = attempt(settings, self.first, self.last)
        note(f"{outcome.status}: {folder.path}")
        return outcome


@dataclass(frozen=True)
class Launcher:
    """The launcher that a command line chooses.

    Attributes:
        overrides: The overrides hydra/launcher=NAME and hydra.launcher.*.
        config_dirs: The user's own folders of YAML files, which may hold launchers' settings.
        root: The folder above the runs, where the launcher keeps its own files.
    """

    overrides: Sequence[str]
    config_dirs: Sequence[str]
    root: Path

    def is_basic(self) -> bool:
        """Return whether the runs go one by one in this process. Raises `UserError` if the overrides are wrong."""
        if not self.overrides:
            return True
        with self._config() as config:
            return str(config.hydra.launcher._target_).endswith(".BasicLauncher")

    def launch(self, runs: Sequence[Settings], first: str, last: str) -> list[Outcome]:
        """Start a job for each run, wait for all of them, and return how each ended."""
        configs = [yaml.safe_dump(settings.values, sort_keys=False) for settings in runs]
        task = _Task(configs, [settings.overrides for settings in runs], first, last)
        with self._config() as config, _terminate_as_interrupt():
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
            launcher = Plugins.instance().instantiate_launcher(context, task, config)
            try:
                jobs = launcher.launch([[f"+number={number}"] for number in range(len(runs))], initial_job_idx=0)
            except Exception as error:  # a job was killed, or the cluster refused: the folders say what was done
                lost = Outcome("failed", f"the launcher gave up, though jobs may still be running: {error}")
                found = [earlier_outcome(settings) or lost for settings in runs]
                return [Outcome("done") if outcome.is_good else outcome for outcome in found]
        outcomes = []
        for job in jobs:
            try:
                outcomes.append(job.return_value)
            except Exception as error:
                outcomes.append(Outcome("failed", str(error)))
        return outcomes

    @contextlib.contextmanager
    def _config(self) -> Iterator[DictConfig]:
        folders = ",".join(_quoted(f"file://{Path(folder).expanduser().resolve()}") for folder in self.config_dirs)
        places = f"hydra.sweep.dir={_quoted(str(self.root))}", f"hydra.searchpath=[{folders}]"
        with hydra.initialize_config_module("asr.conf", job_name="asr", version_base="1.3"):
            try:
                config = hydra.compose(None, [*_QUIET, *places, *self.overrides], return_hydra_config=True)
            except (HydraException, OmegaConfBaseException) as error:
                reason = " ".join(str(error).split("\n\n")[0].split())
                given = " ".join(self.overrides)
                if "Could not find 'hydra/launcher" in reason:
                    names = [package for name, package in _PACKAGES.items() if name in given] or _PACKAGES.values()
                    reason = f"there is no such launcher. Check its name, or pip install {' or '.join(names)}."
                raise UserError(f"{given}: {reason}") from None
            yield config


def _quoted(text: str) -> str:
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM as an interrupt, at which joblib stops its workers. They would otherwise train on as orphans."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
