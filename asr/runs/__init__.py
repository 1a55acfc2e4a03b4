"""Reads and writes the folders of runs, and the cache that runs share.

No other package knows the names or the formats of the files in a run's folder.
"""

from asr.runs.decoded import DecodedSet
from asr.runs.folder import RunFolder, find_runs

__all__ = ["DecodedSet", "RunFolder", "find_runs"]
