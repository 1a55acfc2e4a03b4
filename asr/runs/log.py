"""Writes train.log: each command that has worked in a run's folder, and all of its messages with their times."""

import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from asr import __version__
from asr.errors import UserError
from asr.progress import log_file_only, logger, warn
from asr.runs.folder import RunFolder


class _Held(logging.Handler):
    """Holds the messages that come before a run's folder is known."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


class _LogFile(logging.FileHandler):
    """Appends each message to a file, with its time and its level."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S%z"))

    def handleError(self, record: logging.LogRecord) -> None:
        """Give up the file with one warning. The default would print a traceback for every further message."""
        self.addFilter(lambda _: False)
        warn(f"{self.baseFilename} cannot be written ({sys.exception()}), so it ends here")

    def close(self) -> None:
        with suppress(OSError):  # `handleError` has told of it
            super().close()


@contextmanager
def _handled_by(handler: logging.Handler, *loggers: logging.Logger) -> Iterator[None]:
    for each in loggers:
        each.addHandler(handler)
    try:
        yield
    finally:
        for each in loggers:
            each.removeHandler(handler)


@contextmanager
def holding_messages() -> Iterator[None]:
    """Keep the messages of this block for the log that is opened inside it, such as those of the automatic settings."""
    with _handled_by(_Held(), logger):
        yield


@contextmanager
def appending_messages(folder: RunFolder) -> Iterator[logging.Handler]:
    """Append this process's messages and results to the run's log."""
    with closing(_LogFile(folder.train_log)) as log_file:
        # A user who redirects the messages into this very file already has them there.
        loggers = [log_file_only] if _is_standard_error(folder.train_log) else [logger, log_file_only]
        with _handled_by(log_file, *loggers):
            yield log_file


@contextmanager
def logging_command(folder: RunFolder, run_as: list[str]) -> Iterator[None]:
    """Append a command to the run's log: its command line, its messages and how it ended.

    `run_as` holds the arguments of `asr run` that give this one run. They differ from the command line in a sweep.
    """
    with appending_messages(folder) as log_file:
        _hand_over_held_messages(log_file)
        log_file_only.info(f"command line: {shlex.join(sys.orig_argv)}")
        log_file_only.info(f"asr {__version__}, process {os.getpid()}, in {Path.cwd()}: asr run {shlex.join(run_as)}")
        try:
            yield
        except KeyboardInterrupt:
            log_file_only.error("interrupted")
            raise
        except Exception as error:
            log_file_only.error(str(error), exc_info=not isinstance(error, UserError | OSError))
            raise
        log_file_only.info("done")


def _hand_over_held_messages(log_file: logging.Handler) -> None:
    for held in list(logger.handlers):
        if isinstance(held, _Held):
            logger.removeHandler(held)
            for record in held.records:
                log_file.handle(record)


def _is_standard_error(path: Path) -> bool:
    return os.path.samestat(path.stat(), os.fstat(2))
