"""What the simulated machine is like. One environment variable holds it as JSON, so child processes inherit it."""

import dataclasses
import functools
import json
import os
from contextlib import contextmanager

VARIABLE = "SIMULATED_GPU"
_MACHINE_FAULTS = ("no_compiler", "slow_stock")
_KERNEL_FAULTS = ("hang", "wrong", "slow")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The card, its software and its faults.

    `fault` holds any of these, separated by commas. KERNEL is a Triton function's name, or * for all.
        no_compiler    Triton finds no C compiler.
        hang:KERNEL    The launch never returns.
        wrong:KERNEL   The floats that it stores are 25% too large. If it has none, its integers are 1 too large.
        slow:KERNEL    The launch takes ten seconds on the events' clock.
        slow_stock     Each torch op that one of the product's stock bodies calls takes ten seconds on that clock.
    """

    capability: tuple[int, int] = (9, 0)
    hip: bool = False  # torch claims to be a ROCm build; this one is read only when torch is imported
    arch_list: tuple[str, ...] | None = None  # what torch claims to be compiled for; None keeps the true list
    multiprocessors: int = 1  # more only slow the interpreter down
    memory: int = 16 * 2**30  # bytes; an allocation beyond them raises torch.OutOfMemoryError
    fault: str | None = None
    run_kernels: bool = True  # False is quick, and still checks devices and waits, but kernels write nothing
    large_blocks: bool = True  # see block_sizes.py; False keeps the sizes that a real card gets

    def __post_init__(self):
        for fault in self.faults:
            kind, _, kernel = fault.partition(":")
            if fault not in _MACHINE_FAULTS and not (kind in _KERNEL_FAULTS and kernel):
                raise ValueError(f"unknown fault {fault!r}: see the docstring of Settings")

    @property
    def faults(self):
        return self.fault.split(",") if self.fault else []

    def kernel_has_fault(self, kernel, kind):
        return f"{kind}:{kernel}" in self.faults or f"{kind}:*" in self.faults

    def to_json(self):
        return json.dumps(dataclasses.asdict(self))


@functools.cache
def _from_json(text):
    fields = json.loads(text)
    return Settings(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})


def is_simulated():
    """Tell whether this process has the simulated GPU."""
    return VARIABLE in os.environ


def current():
    return _from_json(os.environ[VARIABLE])


@contextmanager
def simulating(**changes):
    """Change some settings, for this process and for the children that it starts meanwhile."""
    from simulated_gpu import block_sizes

    before = current()
    os.environ[VARIABLE] = dataclasses.replace(before, **changes).to_json()
    block_sizes.apply()
    try:
        yield
    finally:
        os.environ[VARIABLE] = before.to_json()
        block_sizes.apply()
