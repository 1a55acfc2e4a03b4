"""What the searches of a CTC model share. A path has one symbol in each frame, which is blank or a token."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.text.units import BLANK


class CtcTokens(NamedTuple):
    """The tokens of a path, and the first frame of each."""

    tokens: list[int]
    frames: NDArray


def penalise_blank(log_probs: Tensor, penalty: float) -> Tensor:
    """Return the scores (B, T, classes) with `penalty` subtracted from those of blank."""
    if not penalty:
        return log_probs
    is_blank = torch.arange(log_probs.shape[2], device=log_probs.device) == BLANK
    return torch.where(is_blank, log_probs - penalty, log_probs)


def collapse(path: NDArray) -> CtcTokens:
    """Merge each run of equal symbols in a path into one, and drop the blanks."""
    begins_run = np.diff(path, prepend=BLANK) != 0
    frames = np.flatnonzero(begins_run & (path != BLANK))
    return CtcTokens(path[frames].tolist(), frames)
