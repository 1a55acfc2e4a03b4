"""Keeps a sweep from printing again, for each run, what all of its runs share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from asr.progress import logger


class SharedMessages:
    """The messages that every run so far has given. The log in a run's folder gets them each time."""

    def __init__(self) -> None:
        self._shared: set[str] | None = None

    @property
    def has_some(self) -> bool:
        return bool(self._shared)

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """Treat this block as one run, and print only those of its messages that some earlier run did not give."""
        shared = self._shared or set()
        given: set[str] = set()

        def is_news(record: logging.LogRecord) -> bool:
            given.add(record.getMessage())
            return record.getMessage() not in shared

        handlers = list(logger.handlers)  # the run's log file is not among them yet
        for handler in handlers:
            handler.addFilter(is_news)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(is_news)
            self._shared = given if self._shared is None else shared & given
