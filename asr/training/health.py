"""Notices that a run has stopped learning."""

from dataclasses import dataclass, field

from asr.errors import TrainingDiverged, UserError, some
from asr.progress import warn
from asr.training.step_log import Fetched

# Batch norm and saturating activations keep a wrecked model's gradients finite, so that is no proof of health. Each of
# these limits lies orders of magnitude beyond a healthy run.
_ABSURD_RELATIVE_CHANGE = 100  # one step's change of the whole model, divided by the norm of its weights
_ABSURD_WEIGHT_NORM = 1e12
_ABSURD_LOSS_PER_FRAME = 1e4  # guessing costs the logarithm of the number of tokens

ONLY_BLANKS = (
    "the model emits only blanks or silence: no dev utterance got a word. Likely causes: too few steps so far "
    "(raise train.epochs or train.max_steps), a learning rate that is too high or too low (see change/total, and try "
    "another optim.lr), transcripts that do not match their audio, or more labels than frames (see train/unalignable)."
)


@dataclass
class Position:
    """How far a run has come. Checkpoints store these fields by name.

    Attributes:
        step: The number of optimizer steps taken, skipped ones included.
        samples: The number of utterances that all ranks have trained on.
        seconds: The time spent training, up to the last checkpoint.
        skipped_in_a_row: How many of the latest steps were skipped for a gradient that was not finite.
        absurd_losses_in_a_row: How many of the latest steps, skipped ones aside, had an absurd loss.
        owes_validation: Whether the validation that is due at this step has yet to be done.
        reached_target: Whether a validation has reached `train.stop_wer`.
        unalignable: How often a loss has left out each utterance, by id.
    """

    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    skipped_in_a_row: int = 0
    absurd_losses_in_a_row: int = 0
    owes_validation: bool = False
    reached_target: bool = False
    unalignable: dict[str, int] = field(default_factory=dict)


class Diverged(TrainingDiverged):
    """Training cannot recover from what began at the step `first`."""

    def __init__(self, first: int, symptom: str) -> None:
        super().__init__(f"training diverged: {symptom}")
        self.first = first


def check_unalignable(fetched: Fetched, position: Position, utterances: int, reason: str) -> None:
    """Count the utterances that a loss left out, warn of the first ones, and stop if it leaves out all `utterances`."""
    if fetched.unalignable and not position.unalignable:
        warn(f"{len(fetched.unalignable)} samples so far {reason}. They are {some(fetched.unalignable)}.")
    for name in fetched.unalignable:
        position.unalignable[name] = position.unalignable.get(name, 0) + 1
    if len(position.unalignable) == utterances and not fetched.measured["train/loss"].any():
        raise UserError(f"there is nothing to learn from: all training utterances {reason}.")


def check_steps(fetched: Fetched, position: Position, limit: int) -> None:
    """Warn of skipped steps, and raise `Diverged` at the first step that shows that training cannot recover.

    That is a step that wrecks the weights, or the last of `limit` in a row that were skipped or had an absurd loss.
    """
    reports = fetched.reports
    weight_norms = reports.layer_weight_norm.double().norm(dim=1)
    changes = reports.change + reports.constraint_change
    columns = fetched.steps, reports.skipped.tolist(), weight_norms.tolist(), changes.tolist()
    for step, skipped, weight_norm, change, loss in zip(*columns, fetched.loss_per_frame.tolist(), strict=True):
        position.skipped_in_a_row = position.skipped_in_a_row + 1 if skipped else 0
        if position.skipped_in_a_row >= limit:
            raise _gradients_not_finite(step, position)
        if skipped:
            continue
        _check_weights(step, weight_norm, change)
        position.absurd_losses_in_a_row = position.absurd_losses_in_a_row + 1 if _is_absurd(loss) else 0
        if position.absurd_losses_in_a_row >= limit:
            symptom = f"the loss has been absurd for {limit} steps, and is {loss:.3g} per frame at step {step}"
            raise Diverged(step + 1 - limit, symptom)
    rows = reports.skipped.nonzero().flatten().tolist()
    if rows:
        warn(
            f"skipped step {some([fetched.steps[row] for row in rows])}, for a gradient that was not finite. "
            f"Step {fetched.steps[rows[0]]} had {some(fetched.ids[rows[0]], 10)}."
        )


def check_end(position: Position, dev_loss: float | None) -> None:
    """Raise `TrainingDiverged` if the model that training ends with is useless. A short run can get that far.

    `dev_loss` is per frame, and None if no dev utterance has one.
    """
    if position.skipped_in_a_row == position.step:
        raise _gradients_not_finite(position.step, position)
    if dev_loss is not None and _is_absurd(dev_loss):
        raise TrainingDiverged(
            f"training diverged: after step {position.step}, the model's outputs give a dev loss of {dev_loss:.3g} per "
            "frame. Lower optim.lr, or set optim.max_grad_norm or optim.max_change."
        )


def _gradients_not_finite(last: int, position: Position) -> Diverged:
    first = last + 1 - position.skipped_in_a_row
    return Diverged(first, f"the gradients of steps {first} to {last} were not finite")


def _check_weights(step: int, weight_norm: float, change: float) -> None:
    # Both comparisons are false for NaN.
    if not weight_norm <= _ABSURD_WEIGHT_NORM:
        raise Diverged(step, f"the weights had a norm of {weight_norm:.3g} at step {step}")
    if not change <= _ABSURD_RELATIVE_CHANGE * max(weight_norm, 1):  # all weights that are trained may start at 0
        raise Diverged(step, f"step {step} moved the weights by {change:.3g}, and their norm was {weight_norm:.3g}")


def _is_absurd(loss_per_frame: float) -> bool:
    return not abs(loss_per_frame) <= _ABSURD_LOSS_PER_FRAME
