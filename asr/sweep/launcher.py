"""Starts the runs of a sweep side by side, through one of Hydra's launchers.

Hydra sees only the numbers of the jobs. Their settings are put together beforehand, and travel with the task.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from asr.config.files import explaining_hydra_errors, hydra_resolver
from asr.config.sweep_config import SweepConfig
from asr.progress import note
from asr.runs import RunFolder
from asr.settings import Settings
from asr.sweep.jobs import Outcome, attempt, earlier_outcome
from asr.sweep.plugins import plugin_setup


@dataclass(frozen=True)
class _Task:
    """The function that Hydra calls in each job. It holds every run's settings, as YAML, and its overrides."""

    configs: list[str]
    overrides: list[tuple[str, ...]]
    first: str
    last: str

    def __call__(self, job: DictConfig) -> Outcome:
        number = int(job.job_overrides[0].removeprefix("number="))
        settings = Settings.parse(yaml.safe_load(self.configs[number]))
        settings = replace(settings, overrides=self.overrides[number])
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


def launch(shared: SweepConfig, root: Path, runs: Sequence[Settings], first: str, last: str) -> list[Outcome]:
    """Start a job for each run, wait for all of them, and return how each ended. `root` is the folder above them."""
    configs = [yaml.safe_dump(settings.values, sort_keys=False) for settings in runs]
    task = _Task(configs, [settings.overrides for settings in runs], first, last)
    config, context = plugin_setup(shared, root)
    with explaining_hydra_errors(shared.command), hydra_resolver(config):
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
    with _terminate_as_interrupt():
        try:
            jobs = launcher.launch([[f"number={number}"] for number in range(len(runs))], initial_job_idx=0)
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
