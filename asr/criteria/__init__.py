"""Training objectives. The trainer sees only these two types, whichever family it trains."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from asr.data.batch import Batch


class Loss(NamedTuple):
    total: Tensor  # summed over the batch
    frames: int  # of the encoder's output
    parts: dict[str, Tensor]  # the unweighted terms, for the log
    unalignable: Tensor  # (B) whether a term left the utterance out for having too few frames


class Criterion(Protocol):
    def __call__(self, model: Any, batch: Batch, progress: float) -> Loss:
        """`progress` runs from 0 to 1 over training."""
        ...
