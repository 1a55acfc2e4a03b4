"""Messages and progress bars. Messages go through the logger "asr", which writes them to standard error.

Standard output is for results alone.
"""

import logging
import sys
from typing import Any

from tqdm import tqdm


class _AboveTheBars(logging.Handler):
    """Writes each message to standard error without breaking a progress bar that is being drawn there."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


logger = logging.getLogger("asr")
if not logger.handlers:  # a program that has set up this logger before importing asr keeps its own set-up
    logger.addHandler(_AboveTheBars())
    logger.propagate = False  # a handler of the root logger, such as Hydra's, would repeat every message
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def silence() -> None:
    """Turn off this process's messages and bars. Every rank but rank 0 does so, since each would say the same."""
    logger.setLevel(logging.ERROR)


def bar(label: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """Return a progress bar that shows the time left. It is redrawn rarely when it goes to a log file."""
    interval = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        desc=label, total=total, unit=unit, file=sys.stderr, mininterval=interval, maxinterval=60,
        smoothing=0.02, dynamic_ncols=True, disable=not logger.isEnabledFor(logging.INFO), **options,
    )  # fmt: skip


def note(message: str) -> None:
    """Tell the user what is happening."""
    logger.info(message)


def warn(message: str) -> None:
    """Tell the user of something that may need their attention."""
    logger.warning(message)
