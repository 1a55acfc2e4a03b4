"""What the simulated GPU was asked to do."""

import atexit
import os
import pickle
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "SIMULATED_GPU_RECORDS"
_ROOT = str(Path(__file__).resolve().parents[2]) + os.sep
_STOCK_FILES = ("stock", "_stock", "_eager")
_SIMULATOR = str(Path(__file__).resolve().parent) + os.sep


class Site(NamedTuple):
    """Something that the project's code did, and where."""

    what: str
    file: str  # relative to the repository
    line: int
    callers: tuple[str, ...]  # the project's functions on the stack, such as "Trainer.step", innermost first


@dataclass
class Records:
    ops: Counter = field(default_factory=Counter)  # torch ops on the device by name, without views and allocations
    launches: Counter = field(default_factory=Counter)  # Triton launches by the kernel's name
    copies_to_device: Counter = field(default_factory=Counter)  # by Site
    waits: Counter = field(default_factory=Counter)  # by Site: the host waited for the device
    unordered_sums: Counter = field(default_factory=Counter)  # by Site: a GPU would add floats in no fixed order
    kernel_seconds: Counter = field(default_factory=Counter)  # the interpreter's CPU time by kernel

    def waits_inside(self, function):
        """List the waits that happened while a function of this qualified name, such as "Trainer.step", was running."""
        return [site for site in self.waits if function in site.callers]


_whole_process = Records()
_open = [_whole_process]


@contextmanager
def recording():
    """Give the records of what this process does inside the block."""
    records = Records()
    _open.append(records)
    try:
        yield records
    finally:
        _open[:] = [other for other in _open if other is not records]


def count(kind, key, amount=1):
    for records in _open:
        getattr(records, kind)[key] += amount


def _is_project_code(path):
    if path.startswith(_SIMULATOR):
        return Path(path).name.startswith(("test_", "checks_"))
    return path.startswith(_ROOT) and "site-packages" not in path


def _project_frames():
    """List the frames of the product and of the tests that are on the stack, innermost first."""
    frames = []
    frame = sys._getframe(1)
    while frame is not None:
        if _is_project_code(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def inside_stock_body():
    """Tell whether an op's stock body, or the optimizer's, is running."""
    return any(Path(frame.f_code.co_filename).name.startswith(_STOCK_FILES) for frame in _project_frames())


def site(what):
    """Find the innermost line of the product or of a test on the stack."""
    frames = _project_frames()
    if not frames:
        return Site(what, "?", 0, ())
    callers = tuple(frame.f_code.co_qualname for frame in frames)
    return Site(what, frames[0].f_code.co_filename.removeprefix(_ROOT), frames[0].f_lineno, callers)


def save_at_exit():
    """Leave this process's records in the folder that `run_on_simulated_gpu` reads."""
    folder = os.environ.get(FOLDER_VARIABLE)
    started = time.monotonic_ns()
    process = os.getpid()

    def save():
        if folder and os.getpid() == process and os.path.isdir(folder):
            unfinished = Path(folder, f"{process}.unfinished")
            unfinished.write_bytes(pickle.dumps(_whole_process))
            unfinished.rename(Path(folder, f"{started:020}-{process}.records"))

    atexit.register(save)


def load(folder):
    """Read the records of each process that imported torch and ended normally, by process id, the oldest first."""
    paths = sorted(Path(folder).glob("*.records"))
    return {int(path.stem.partition("-")[2]): pickle.loads(path.read_bytes()) for path in paths}
