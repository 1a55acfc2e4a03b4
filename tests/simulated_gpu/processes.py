"""Starts processes that have the simulated GPU, from a test that has not."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from simulated_gpu import records, settings

# The simulator uses private functions of both, and the layout of one of torch's C++ classes.
TORCH_VERSION = "2.14.1"
TRITON_VERSION = "3.8"
_REAL_GPU = "the simulated GPU cannot run beside a real one"
_PACKAGE = Path(__file__).resolve().parent


class Finished(NamedTuple):
    returncode: int
    stdout: str
    stderr: str
    records: records.Records  # of the process itself
    child_records: list[records.Records]  # of the Python processes that it started and that ended normally


@functools.cache
def why_unavailable():
    """Say why this machine cannot have the simulated GPU, or return None."""
    from importlib import metadata

    import torch

    if torch.cuda.is_available() and not settings.is_simulated():
        return _REAL_GPU
    if sys.platform != "linux" or torch.version.cuda is None or torch.__version__.partition("+")[0] != TORCH_VERSION:
        return f"the simulated GPU needs a CUDA build of torch {TORCH_VERSION} on Linux; this is {torch.__version__}"
    tritons = [distribution.version for distribution in metadata.distributions(name="triton")]
    if not tritons or not tritons[0].startswith(f"{TRITON_VERSION}."):
        return f"the simulated GPU needs Triton {TRITON_VERSION}"
    return None


def run_on_simulated_gpu(arguments, *, cwd=None, environment=None, timeout=900, **changes):
    """Run `python ARGUMENTS...`, such as ["-m", "asr", "doctor"], and return what it printed and did.

    `environment` adds variables. The other keywords are fields of `Settings`.
    """
    import pytest

    if reason := why_unavailable():
        if os.environ.get("ASR_REQUIRE_SIMULATED_GPU") and reason != _REAL_GPU:
            pytest.fail(reason)  # CI must not stay green by skipping all of these tests
        pytest.skip(reason)
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | (environment or {})
        paths = [_PACKAGE / "site", _PACKAGE.parent, variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        variables[settings.VARIABLE] = settings.Settings(**changes).to_json()
        variables[records.FOLDER_VARIABLE] = folder
        command = [sys.executable, "-X", "faulthandler", *map(str, arguments)]
        # Files, since a pipe would stay open for as long as any grandchild lives.
        with open(f"{folder}/stdout", "w") as stdout, open(f"{folder}/stderr", "w") as stderr:
            process = subprocess.Popen(command, cwd=cwd, env=variables, stdout=stdout, stderr=stderr, process_group=0)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired as error:
            error.add_note(Path(stderr.name).read_text())
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # no hanging kernel outlives the test
            process.wait()
        by_process = records.load(folder)
        own = by_process.pop(process.pid, records.Records())
        printed = Path(stdout.name).read_text(), Path(stderr.name).read_text()
        return Finished(process.returncode, *printed, own, list(by_process.values()))


def call_on_simulated_gpu(function, *arguments, **options):
    """Call a module-level function, which may be in a test file, and return its result. Both ways go by pickle."""
    with tempfile.TemporaryDirectory() as folder:
        call = Path(folder, "call")
        result = Path(folder, "result")
        call.write_bytes(pickle.dumps((function.__code__.co_filename, function.__name__, arguments)))
        done = run_on_simulated_gpu(["-P", "-m", "simulated_gpu.call", call, result], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return pickle.loads(result.read_bytes())


def pytest_on_simulated_gpu(*arguments, **options):
    """Run pytest from the repository's root, and assert that some test passed and none failed."""
    options.setdefault("cwd", _PACKAGE.parents[1])
    done = run_on_simulated_gpu(["-m", "pytest", "-p", "no:cacheprovider", "-p", "no:xdist", *arguments], **options)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
    return done
