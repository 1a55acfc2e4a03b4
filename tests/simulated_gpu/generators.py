"""Random numbers on the device. They are the CPU's kind, from generators apart from the host's."""

from contextlib import contextmanager

import torch

_HostGenerator = torch.Generator
default = _HostGenerator()


class _EveryGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_EveryGenerator):
    """Stands in for torch.Generator, which needs a driver for the device "cuda"."""

    def __new__(cls, device="cpu"):
        return _HostGenerator("cpu")


def manual_seed(seed):
    default.manual_seed(seed)


def get_rng_state(device="cuda"):
    return default.get_state()


def set_rng_state(new_state, device="cuda"):
    default.set_state(new_state)


@contextmanager
def drawing_on_device():
    """Make the CPU's kernels draw from the device's generator. Not every op takes a generator as an argument."""
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(default.get_state())
    try:
        yield
    finally:
        default.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)
