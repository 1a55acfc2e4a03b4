"""Runs functions in a child process under a time limit.

A process cannot recover from a GPU kernel that spins or reads out of bounds, so untried kernels run in a child.
Run as a program, this module is that child: `python -m asr.child_process PARENT_PID`.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from io import BufferedReader
from threading import Thread
from typing import IO, Any, TypeVar, cast

from asr.processes import end_with_parent

_Result = TypeVar("_Result")
_START_SECONDS = 180  # importing torch from a cold network disk can take minutes
_REAP_SECONDS = 30  # a driver can take this long to give up a kernel that spins


class ChildFailed(RuntimeError):
    """The function raised an error in the child, or the child died."""


class ChildTimedOut(ChildFailed):
    """The function did not return within its time limit, so the child was killed."""


class ChildProcess:
    """One child that serves call after call. After any failure it is replaced, since its GPU context may be broken."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] | None = None

    def call(self, function: Callable[..., _Result], *arguments: Any, seconds: float) -> _Result:
        """Return `function(*arguments)` as the child computes it. The time that the child takes to start is extra."""
        try:
            self.start()
            result: _Result = self._exchange(function, arguments, seconds)
        except BaseException:
            self.close()
            raise
        return result

    def start(self, seconds: float = _START_SECONDS) -> None:
        """Start the child unless it is running, and wait until it has imported torch."""
        if self._process is not None:
            return
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with the child)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "asr.child_process", str(os.getpid())],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._output, start_new_session=True,
        )  # fmt: skip
        try:
            self._exchange(_import_torch, (), seconds)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Kill the child, and every process that it has started."""
        process = self._process
        self._process = None
        if process is None:
            return
        with suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_REAP_SECONDS)
        for stream in process.stdin, self._output:
            with suppress(BrokenPipeError):
                assert stream is not None
                stream.close()

    def _exchange(self, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float) -> Any:
        reply: Future[tuple[bool, Any]] = Future()
        request = pickle.dumps((function, arguments))
        Thread(target=_send_and_receive, args=(self._process, request, reply), daemon=True).start()
        try:
            succeeded, value = reply.result(seconds)
        except TimeoutError:
            raise ChildTimedOut(f"it did not finish within {seconds:.0f} s") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ChildFailed(f"its process died{self._last_words()}") from None
        if not succeeded:
            raise ChildFailed(value)
        return value

    def _last_words(self) -> str:
        assert self._output is not None
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return f" after printing '{lines[-1][:300]}'" if lines else ""


def _send_and_receive(process: subprocess.Popen[bytes], request: bytes, reply: Future[Any]) -> None:
    assert process.stdin is not None and process.stdout is not None
    try:
        process.stdin.write(request)
        process.stdin.flush()
        reply.set_result(pickle.load(process.stdout))
    except Exception as error:
        process.stdout.close()
        reply.set_exception(error)


def _import_torch() -> None:
    import torch  # noqa: F401


def _serve(parent: int) -> None:
    end_with_parent(parent)
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints must not mix with the replies
    requests = cast(BufferedReader, sys.stdin.buffer)
    while requests.peek(1):
        try:
            function, arguments = pickle.load(requests)
            reply = True, function(*arguments)
        except Exception as error:
            reply = False, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
