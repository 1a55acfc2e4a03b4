"""Notices that a run has stopped learning."""

from collections.abc import Callable
from dataclasses import dataclass, field

from asr.errors import TrainingDiverged, UserError, some
from asr.progress import warn
from asr.training.step_log import Fetched

ONLY_BLANKS = (
    "the model emits only blanks: no dev utterance got a word. Likely causes: too few steps so far (raise "
    "train.epochs or train.max_steps), a learning rate that is too high or too low (see change/total, and try another "
    "optim.lr), transcripts that do not match their audio, or more labels than frames (see train/unalignable)."
)


@dataclass
class Position:
    """How far a run has come. Checkpoints store these fields by name.

    Attributes:
        step: The number of optimizer steps taken, skipped ones included.
        samples: The number of utterances that all ranks have trained on.
        seconds: The time spent training, up to the last checkpoint.
        skipped_in_a_row: How many of the latest steps were skipped for a gradient that was not finite.
        reached_target: Whether a validation has reached `train.stop_wer`.
        unalignable: How often a loss has left out each utterance, by id.
    """

    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    skipped_in_a_row: int = 0
    reached_target: bool = False
    unalignable: dict[str, int] = field(default_factory=dict)


class Diverged(TrainingDiverged):
    """The gradients of all steps from `first` to `last` were not finite."""

    def __init__(self, first: int, last: int) -> None:
        super().__init__(f"training diverged: the gradients of steps {first} to {last} were not finite")
        self.first = first


def check_unalignable(fetched: Fetched, position: Position, utterances: int, reason: str) -> None:
    """Count the utterances that a loss left out, warn of the first ones, and stop if it leaves out all `utterances`."""
    if fetched.unalignable and not position.unalignable:
        warn(f"{len(fetched.unalignable)} samples so far {reason}. They are {some(fetched.unalignable)}.")
    for name in fetched.unalignable:
        position.unalignable[name] = position.unalignable.get(name, 0) + 1
    if len(position.unalignable) == utterances and not fetched.measured["train/loss"].any():
        raise UserError(f"there is nothing to learn from: all training utterances {reason}.")


def check_skipped(fetched: Fetched, position: Position, limit: int, ids_of: Callable[[int], list[str]]) -> None:
    """Warn of skipped steps, and raise `Diverged` after `limit` in a row. `ids_of` gives a step's utterances."""
    skipped_steps = []
    for step, skipped in zip(fetched.steps, fetched.reports.skipped.tolist(), strict=True):
        if not skipped:
            position.skipped_in_a_row = 0
            continue
        position.skipped_in_a_row += 1
        skipped_steps.append(step)
        if position.skipped_in_a_row >= limit:
            raise Diverged(step + 1 - position.skipped_in_a_row, step)
    if skipped_steps:
        warn(
            f"skipped step {some(skipped_steps)}, for a gradient that was not finite. "
            f"Step {skipped_steps[0]} had {some(ids_of(skipped_steps[0]), 10)}."
        )
