"""Signals, child processes that do not outlive their parent, and work on many files over all cores."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from asr.progress import bar

_STOPS = signal.SIGINT, signal.SIGTERM
_ECHO_SECONDS = 1.0  # `timeout` signals a process and then its group, which is one request
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_WORTH_PROCESSES = 4000  # files
_CHUNK = 250


@contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it may have handlers
        yield
        return
    # torchrun leaves handlers of its own for the last two.
    before = {number: signal.getsignal(number) for number in (*_STOPS, signal.SIGHUP, signal.SIGQUIT)}
    try:
        for number in _STOPS:
            signal.signal(number, handler)
        yield
    finally:
        for number, old in before.items():
            if old is not None:
                signal.signal(number, old)


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM raises KeyboardInterrupt, as Ctrl-C does."""
    with _handling(signal.default_int_handler):
        yield


@contextmanager
def deferred_stop() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether SIGTERM or Ctrl-C has come. A second Ctrl-C interrupts at once."""
    times: list[float] = []

    def remember(number: int, _: Any) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] - times[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt

    with _handling(remember):
        yield lambda: bool(times)


def _end_after(wait: Callable[[], object]) -> None:
    """An orphan would keep the locks that it inherited, or write to a folder that is no longer locked."""

    def watch() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def end_with_parent(parent: int) -> None:
    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)

    _end_after(wait)


def serve_parent(*_: object) -> None:
    """For a worker of multiprocessing. A stop sent to all of a job's processes is left to the parent, which needs
    the worker until it has saved. The parent's own SIGTERM still ends it."""
    if (parent := multiprocessing.parent_process()) is None:
        return

    def wait_for_termination() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_termination, daemon=True).start()
    _end_after(parent.join)


def map_files(label: str, function: Callable[[_Item], _Result], files: Sequence[_Item]) -> list[_Result]:
    """In processes, since threads would queue for the interpreter: most of the work on a file is Python's."""
    import torch  # here, since commands that never need torch import this module

    cores = torch.get_num_threads()
    if cores == 1 or len(files) < _WORTH_PROCESSES:
        return list(bar(label, len(files), "file", iterable=map(function, files), delay=2))
    pool = ProcessPoolExecutor(cores, initializer=serve_parent)
    try:
        return list(bar(label, len(files), "file", iterable=pool.map(function, files, chunksize=_CHUNK), delay=2))
    finally:
        pool.shutdown(cancel_futures=True)
