"""A run's folder has moved to asr.runs."""

from asr.runs import RunFolder
from asr.runs.migrations import current_format

__all__ = ["FORMAT", "RunFolder"]
FORMAT = current_format("info")
