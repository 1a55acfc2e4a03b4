"""Turns the symbols that a CTC model's path takes in each frame into tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.text.units import BLANK


class CtcTokens(NamedTuple):
    """The tokens of a path, and the first frame of each."""

    tokens: list[int]
    frames: NDArray


def collapse(path: NDArray) -> CtcTokens:
    """Merge each run of equal symbols in a path into one, and drop the blanks."""
    begins_run = np.diff(path, prepend=BLANK) != 0
    frames = np.flatnonzero(begins_run & (path != BLANK))
    return CtcTokens(path[frames].tolist(), frames)
