"""Messages and progress bars. Messages go through the logger "asr", which writes them to standard error.

Standard output is for results alone.
"""

import io
import logging
import os
import sys
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30
_LINE_FORMAT = "{desc}: {n_fmt}/{total_fmt} {unit}, {elapsed} so far, {remaining} left{postfix}"


def discard_output(stream: TextIO) -> None:
    """Send all that is still written to a stream to the null device. That is for a pipe whose reader has gone."""
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), stream.fileno())


class _AboveTheBars(logging.Handler):
    """Writes each message to standard error without breaking a progress bar that is being drawn there."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        bars = sys.modules.get("tqdm")  # no bar exists before that is imported, and asr.optim must work without it
        write = bars.tqdm.write if bars else print
        try:
            write(prefix + self.format(record), file=sys.stderr)
        except BrokenPipeError:
            discard_output(sys.stderr)  # training must not lose steps because nobody reads its messages


class _AsMessages(io.StringIO):
    """Takes the place of a terminal for tqdm, and turns each drawing of a bar into a message of one plain line."""

    def write(self, text: str) -> int:
        if text.strip():
            note(text.strip())
        return len(text)


logger = logging.getLogger("asr")
if not logger.handlers:  # a program that has set up this logger before importing asr keeps its own set-up
    logger.addHandler(_AboveTheBars())
    logger.propagate = False  # a handler of the root logger, such as Hydra's, would repeat every message
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)

# What goes to this logger has reached the user in another way, so only the log file of a run takes it.
log_file_only = logging.getLogger("asr.log_file")
log_file_only.addHandler(logging.NullHandler())
log_file_only.propagate = False


def silence() -> None:
    """Turn off this process's messages and bars. Every rank but rank 0 does so, since each would say the same."""
    logger.setLevel(logging.ERROR)


def bar(label: str, total: int | None, unit: str, **options: Any) -> "tqdm":
    """Return a progress bar that shows the time left. In redirected output it is a plain line every half minute."""
    from tqdm import tqdm

    style: dict[str, Any]
    if sys.stderr.isatty():
        style = {"file": sys.stderr, "mininterval": 0.2, "dynamic_ncols": True} | options
    else:
        style = options | {
            "file": _AsMessages(),
            "bar_format": _LINE_FORMAT,
            "delay": _SECONDS_BETWEEN_LINES,
            "mininterval": _SECONDS_BETWEEN_LINES,
            "position": 0,  # any other would move the cursor
        }
    is_silent = not logger.isEnabledFor(logging.INFO)
    return tqdm(desc=label, total=total, unit=unit, maxinterval=60, smoothing=0.02, disable=is_silent, **style)


def note(message: str) -> None:
    """Tell the user what is happening."""
    logger.info(message)


def warn(message: str) -> None:
    """Tell the user of something that may need their attention."""
    logger.warning(message)


def result(text: str) -> None:
    """Print a result on standard output, and add it to the log file of the run, if one is open."""
    log_file_only.info(text)
    print(text)
