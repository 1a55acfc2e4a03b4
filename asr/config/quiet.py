"""Hides the messages of settings that are put together only to be compared, and not to be run."""

from collections.abc import Iterator
from contextlib import contextmanager

from asr.progress import logger


@contextmanager
def without_messages() -> Iterator[None]:
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
