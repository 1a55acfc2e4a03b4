"""Installs each part of the simulator right after the module that it changes is imported.

So a process pays nothing for torch or Triton unless it imports them itself.
"""

import importlib.abc
import os
import sys

from simulated_gpu import block_sizes, records, settings


def _after_torch():
    from simulated_gpu import cuda_api, operators

    cuda_api.install()
    operators.install()
    records.save_at_exit()


def _after_torchaudio():
    from simulated_gpu import operators

    operators.route_to_host("torchaudio")


def _after_triton():
    from simulated_gpu import kernels

    kernels.install()


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, actions):
        self._actions = actions

    def find_spec(self, name, path=None, target=None):
        if name not in self._actions:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module):
            execute(module)
            self._actions[name]()

        spec.loader.exec_module = execute_and_act
        return spec


def install():
    if not settings.is_simulated():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    actions = {"torch": _after_torch, "torchaudio": _after_torchaudio, "triton": _after_triton}
    actions |= dict.fromkeys(block_sizes.LARGE_BLOCKS, block_sizes.apply)
    sys.meta_path.insert(0, _ImportWatcher(actions))
