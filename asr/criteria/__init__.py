"""Training objectives. The trainer sees only these two types, whichever family it trains."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from asr.data.batch import Batch


class Loss(NamedTuple):
    """The loss of one micro-batch.

    Attributes:
        total: The weighted sum of all terms, summed over the utterances.
        frames: The number of the encoder's output frames in all utterances.
        parts: Each term by its name, without its weight, for the log.
        unalignable: For each utterance, whether a term left it out because its transcript does not fit its frames.
    """

    total: Tensor
    frames: int
    parts: dict[str, Tensor]
    unalignable: Tensor


class Criterion(Protocol):
    """A training objective.

    If it has a true attribute `takes_two_copies`, the second half of each batch repeats the first with other masks.
    The criterion then sums over all rows as usual, and the trainer takes the mean of the two copies.
    """

    def __call__(self, model: Any, batch: Batch, progress: float) -> Loss:
        """Run the model on a micro-batch and return its loss. `progress` runs from 0 to 1 over training."""
        ...
