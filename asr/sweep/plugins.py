"""Sets up Hydra's launcher and sweeper plugins for runs whose settings asr puts together by itself."""

import copy
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from asr.config.sweep_config import SweepConfig
from asr.config.values import escaped


class _Loader(ConfigLoaderImpl):
    """Hands a job its overrides without applying them. Hydra would refuse any key that only a class has."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        with open_dict(config):
            config.job_overrides = escaped(list(sweep_overrides))
        return config


def plugin_setup(shared: SweepConfig, root: Path) -> tuple[DictConfig, HydraContext]:
    """Return the settings and the context that a plugin is given. It keeps its own files in `root`."""
    config = copy.deepcopy(shared.config)
    config.hydra.sweep.dir = escaped(str(root))
    config.hydra.sweep.subdir = "."
    config.hydra.job.chdir = False
    config.hydra.callbacks = {}
    return config, HydraContext(_Loader(ConfigSearchPathImpl()), Callbacks(config))
