"""Signals, child processes that do not outlive their parent, and work on many files over all cores."""

import gc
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

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
# `timeout` signals a process and then its group. Signals this close together count as one request.
_SAME_REQUEST_SECONDS = 1.0
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MIN_FILES_FOR_PROCESSES = 4000  # with fewer files than this, starting the processes takes longer than the work
_MIN_SLOW_ITEMS = 8
_CHUNK = 250  # files that a process is given at a time


@contextmanager
def _stop_signals_handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python lets only that thread set handlers
        yield
        return
    # SIGHUP and SIGQUIT are restored too, because torchrun leaves its own handlers on them.
    before = {number: signal.getsignal(number) for number in (*_STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)}
    try:
        for number in _STOP_SIGNALS:
            signal.signal(number, handler)
        yield
    finally:
        for number, old in before.items():
            if old is not None:
                signal.signal(number, old)


@contextmanager
def interruptible() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt inside the block, as Ctrl-C does."""
    with _stop_signals_handled_by(signal.default_int_handler):
        yield


@contextmanager
def deferred_stop() -> Iterator[Callable[[], bool]]:
    """Hold back SIGTERM and Ctrl-C, and yield a function that tells whether one has arrived.

    A second Ctrl-C interrupts at once.
    """
    times: list[float] = []

    def remember(number: int, _: Any) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] - times[0] > _SAME_REQUEST_SECONDS:
            raise KeyboardInterrupt

    with _stop_signals_handled_by(remember):
        yield lambda: bool(times)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which would scan millions of new objects again and again and find no cycle."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def forking_workers() -> Iterator[None]:
    """Keep the processes that are forked inside the block from collecting the garbage that they inherit.

    Garbage may own threads, as FFmpeg's resampler does. A forked process has none of them, and would wait for ever for
    them to end.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _end_after(wait: Callable[[], object]) -> None:
    """End this process as soon as `wait`, which runs in a background thread, returns.

    An orphaned process would keep the locks that it inherited, or write to a folder that is no longer locked.
    """

    def watch() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def end_with_parent(parent: int) -> None:
    """End this process when the process with the id `parent`, which started it, has ended."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)

    _end_after(wait)


def serve_parent(*_: object) -> None:
    """Set up a multiprocessing worker so that it ends only when its parent ends or terminates it.

    Schedulers send a stop signal to all processes of a job. The worker ignores it, because the parent needs the
    worker until it has saved a checkpoint.
    """
    parent = multiprocessing.parent_process()
    if parent is None:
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


def _serve_parent_quietly() -> None:
    """Set up a worker whose standard error is discarded. Its exceptions still reach the parent."""
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), 2)  # before `serve_parent` starts any thread
    serve_parent()


def _workers_start_at_once() -> bool:
    """Return whether workers are forked. Otherwise each would first import the user's program again."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon  # a daemon may have no children


def map_files(
    label: str, function: Callable[[_Item], _Result], files: Sequence[_Item], is_noisy: bool = False
) -> list[_Result]:
    """Apply `function` to each file under a progress bar, and return the results in order.

    Many files are spread over a process for each core. Threads would not help, since most of the work is Python's.

    `is_noisy` says that a C library may write to standard error, which workers then discard. Even a few files go to a
    worker where that is quick, since silencing this process would also silence its other threads.
    """
    workers = _worker_count(len(files) >= _MIN_FILES_FOR_PROCESSES)
    return list(_results(label, function, files, workers, _CHUNK, is_noisy))


def map_slow(
    label: str, function: Callable[[_Item], _Result], items: Sequence[_Item], is_noisy: bool = False
) -> Iterator[_Result]:
    """Like `map_files`, for work of which even a few items are worth spreading. The results come as they are ready."""
    workers = _worker_count(len(items) >= _MIN_SLOW_ITEMS and _workers_start_at_once())
    return _results(label, function, items, workers, 1, is_noisy and bool(items))


def _worker_count(is_worth_spreading: bool) -> int:
    import torch  # imported late, because commands that never need torch import this module

    return torch.get_num_threads() if is_worth_spreading else 1


def _serve_parent_on_one_core(is_noisy: bool) -> None:
    import torch

    if is_noisy:
        _serve_parent_quietly()
    else:
        serve_parent()
    torch.set_num_threads(1)  # a forked process hangs if it calls on its parent's pool of threads


def _results(
    label: str, function: Callable[[_Item], _Result], items: Sequence[_Item], workers: int, chunk: int, is_noisy: bool
) -> Iterator[_Result]:
    if workers == 1 and not (is_noisy and _workers_start_at_once()):
        yield from bar(label, len(items), "file", iterable=map(function, items), delay=2)
        return
    pool = ProcessPoolExecutor(workers, initializer=_serve_parent_on_one_core, initargs=(is_noisy,))
    try:
        with forking_workers():
            results = pool.map(function, items, chunksize=chunk)
        yield from bar(label, len(items), "file", iterable=results, delay=2)
    finally:
        pool.shutdown(cancel_futures=True)
