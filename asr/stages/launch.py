"""Starts the ranks of a training run when the user has not used torchrun. Each rank runs `asr.stages.rank`."""

import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from asr.errors import TrainingDiverged, UserError
from asr.parallel.ranks import LostContact, check_gpus
from asr.processes import interruptible
from asr.progress import note
from asr.stages.context import Context

# The errors that a rank reports to the launcher, by the suffix of the report's file. A subclass precedes its parent.
FAULTS: dict[str, type[BaseException]] = {
    "diverged": TrainingDiverged,
    "input": UserError,
    "lost": LostContact,
    "system": OSError,
    "stop": KeyboardInterrupt,
}


@contextmanager
def flushing_subnormals() -> Iterator[None]:
    """Treat subnormal numbers as zero. They turn up as a model grows confident, and slow a CPU several times over."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def train_on_ranks(context: Context) -> None:
    """Run torchrun in this process, which holds the lock of the run's folder. Raise what made the ranks stop."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    count = _process_count(context)
    note(f"starting {count} rank(s) with torchrun")
    # Leaving `interruptible` also takes away the signal handlers that torchrun installs.
    with tempfile.TemporaryDirectory(prefix="asr-ranks-") as scratch, _environment(count), interruptible():
        (Path(scratch) / "settings.json").write_text(json.dumps(context.settings.values))
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", f"--log-dir={scratch}"]
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup
            options.append("--signals-to-handle=SIGTERM,SIGINT,SIGQUIT")
        try:
            torchrun.run(torchrun.parse_args([*options, "-m", "asr.stages.rank", scratch, str(os.getpid())]))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError as error:
            codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
            raise _cause(Path(scratch), codes) from None


def _process_count(context: Context) -> int:
    parallel = context.settings.parallel
    on_gpu = context.device.type == "cuda"
    fewest = 2 * (parallel.tensor_ranks or 2) if parallel.layout == "hybrid" else 2
    count = parallel.processes or (torch.cuda.device_count() if on_gpu else fewest)
    parallel.grid(count)  # which refuses a count that the layout cannot use
    if on_gpu:
        check_gpus(count)
        torch.cuda.empty_cache()
    return count


@contextmanager
def _environment(count: int) -> Iterator[None]:
    """Let the ranks import what this process would, and share its cores. Silence torchrun, which buries the cause."""
    before = dict(os.environ)
    logger = logging.getLogger("torch.distributed.elastic")
    level = logger.level
    paths = [path or os.getcwd() for path in sys.path]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONSAFEPATH="1", PYTHON_EXEC=sys.executable)
    os.environ["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // count))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    logger.setLevel(logging.CRITICAL)
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        logger.setLevel(level)
        os.environ.clear()
        os.environ.update(before)


def report_fault(scratch: Path, rank: int, error: BaseException) -> None:
    """Leave a rank's error in a file, where the launcher finds it."""
    kind = next(kind for kind, error_class in FAULTS.items() if isinstance(error, error_class))
    (scratch / f"{rank}.{kind}").write_text(json.dumps(str(error)))


def _cause(scratch: Path, codes: dict[int, int]) -> BaseException:
    """Return the error that made the ranks stop, given the exit codes of those that failed."""

    def reported(kind: str) -> str | None:
        return next((json.loads(path.read_text() or '""') for path in sorted(scratch.glob(f"*.{kind}"))), None)

    for kind in "diverged", "input", "system":
        message = reported(kind)
        if message:
            return FAULTS[kind](message)
    silent = [rank for rank in codes if not any(scratch.glob(f"{rank}.*"))]
    if not silent:
        message = reported("lost")
        return LostContact(message) if message else KeyboardInterrupt()
    # torchrun sends SIGTERM to the survivors, so a rank that ended in another way is the one that failed first.
    rank = next((rank for rank in silent if codes[rank] != -signal.SIGTERM), silent[0])
    how = f"was killed ({signal.strsignal(-codes[rank])})" if codes[rank] < 0 else "failed with the error above"
    return ChildProcessError(
        f"rank {rank} {how}, which ended the others. The same command goes on from the last checkpoint."
    )
