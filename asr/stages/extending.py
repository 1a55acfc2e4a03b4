"""Lets a run go on for longer than it was started for, when a command raises train.epochs or train.max_steps."""

import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from asr.errors import UserError
from asr.optim.schedules import Horizon
from asr.progress import note, warn
from asr.runs import RunFolder, changes, earlier, naming
from asr.settings import Settings, affects_training, flatten, training_values
from asr.settings.keys import LENGTH_KEYS, as_override
from asr.stages.context import Context
from asr.training.trainer import Trainer


def is_asked(context: Context) -> bool:
    """Return whether the command asks for a longer run than the folder holds. Raises `UserError` if it cannot be."""
    folder = context.folder
    if not changes.pending(folder, context.settings, LENGTH_KEYS):
        return False
    if folder.can_resume() and not folder.has_step_checkpoint():
        raise UserError(
            f"{folder.path} cannot be trained further: it has no checkpoints/step-*.pt, which holds the optimizer's "
            f"state. To start from its weights with a new optimizer, give them as train.init_from in another exp_dir."
        )
    return True


def begin(context: Context, trainer: Trainer, peak_learning_rate: float) -> None:
    """Make the command's length the run's own, keep any finished model, and say what becomes of the schedule.

    The trainer has loaded the newest checkpoint, if there is one. The new length is stored last, so that after a kill
    at any point the same command begins the extension again.
    """
    folder = context.folder
    changed = changes.pending(folder, context.settings, LENGTH_KEYS)
    if changed and trainer.position.step:
        stored = folder.read_config()["train"]
        before = Horizon.of(trainer.horizon.steps_per_epoch, stored["epochs"], stored["max_steps"])
        _check_goes_further(context, trainer, before)
        note("\n  ".join(_describe(context.settings, trainer, before, peak_learning_rate)))
        if folder.has_finished():
            note(f"the earlier model and its results are kept in {earlier.keep_finished_model(folder)}")
        _record(folder, trainer.position.step, before, trainer.horizon)
    changes.adopt(folder, changed)


def _check_goes_further(context: Context, trainer: Trainer, before: Horizon) -> None:
    train = context.settings.train
    path = context.folder.path
    if trainer.position.reached_target:
        raise UserError(
            f"{path} has reached train.stop_wer={train.stop_wer:g}, which ends it however long it may train. "
            "To train its weights further, give it as train.init_from in another exp_dir."
        )
    total = trainer.horizon.total_steps
    if total <= before.total_steps:
        limit = f"train.max_steps={total}" if total == train.max_steps else f"train.epochs={train.epochs}"
        raise UserError(
            f"{path} is a run of {before.total_steps} steps, and {limit} ends it after {total}, so it would not train "
            f"further. Raise that too; an epoch has {before.steps_per_epoch} steps."
        )


def _describe(settings: Settings, trainer: Trainer, before: Horizon, peak: float) -> Iterator[str]:
    """Yield the lines that compare the last step under the old length with the next step under the new one."""
    step = trainer.position.step
    after = trainer.horizon
    schedule = settings.schedule
    yield f"extending the run from {before.total_steps} to {after.total_steps} steps, with the optimizer's state"
    yield (
        f"learning rate: {schedule.rate(peak, step, before):.3g} at step {step}, "
        f"then {schedule.rate(peak, step + 1, after):.3g} at step {step + 1}, "
        f"and {schedule.rate(peak, after.total_steps, after):.3g} at the end"
    )
    ramps_before = _ramps(settings, step / before.total_steps)
    ramps_after = _ramps(settings, (step + 1) / after.total_steps)
    for name, value in ramps_before.items():
        yield f"{name}: {value:.3f} at step {step}, then {ramps_after[name]:.3f} at step {step + 1}"
    if not _follows_the_same_course(settings, step, before, after, peak):
        yield f"the steps so far followed the shorter schedule, so an unbroken run of {after.total_steps} would differ"


def _ramps(settings: Settings, progress: float) -> dict[str, float]:
    """Return the values, by name, that follow the fraction of training that is done."""
    ramps: dict[str, float] = {}
    for section in settings.loss, settings.model:
        if hasattr(section, "ramps"):
            ramps |= section.ramps(progress)
    return ramps


def _follows_the_same_course(settings: Settings, steps: int, before: Horizon, after: Horizon, peak: float) -> bool:
    """Return whether the first `steps` steps have the same learning rates and ramps under both lengths."""

    def course(step: int, horizon: Horizon) -> tuple[float, dict[str, float]]:
        return settings.schedule.rate(peak, step, horizon), _ramps(settings, step / horizon.total_steps)

    return all(course(step, before) == course(step, after) for step in range(1, steps + 1))


def _record(folder: RunFolder, step: int, before: Horizon, after: Horizon) -> None:
    extension = {"step": step, "total_steps_before": before.total_steps, "total_steps": after.total_steps}
    others = [each for each in folder.read_info().get("extended", []) if each != extension]
    folder.update_info(extended=[*others, extension])


def point_out_shorter_run(context: Context) -> None:
    """Warn if a run begins beside one that it could have extended, because the length is part of its folder's name."""
    path = context.folder.path
    if context.folder.can_resume() or not naming.is_named_after_overrides(path):
        return
    if not changes.spells_out(context.settings, LENGTH_KEYS):
        return
    # A stored config.yaml has lists where the settings have tuples.
    own = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in training_values(context.settings).items()
    }
    shorter = {}
    for other in context.folder.neighbours():
        try:
            values = {key: value for key, value in flatten(other.read_values()).items() if affects_training(key)}
        except UserError:
            continue  # that run's own command will tell of its damaged settings
        if other.has_step_checkpoint() and _is_start_of(values, own):
            shorter[other.path] = values
    if shorter:
        longest = max(shorter, key=lambda each: _limits(shorter[each]))
        length = " ".join(as_override(key, shorter[longest][key]) for key in LENGTH_KEYS if shorter[longest][key])
        warn(
            f"this command trains a new run in {path}, from the first step. To go on with {longest} instead, which is "
            f"the same run with {length}, add {shlex.quote(f'exp_dir={longest}')}"
        )


def _is_start_of(values: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """Return whether two runs' training settings differ in their length at most, and the first is not the longer."""
    differing = [key for key in values.keys() | own.keys() if values.get(key) != own.get(key)]
    if not all(key in LENGTH_KEYS or changes.is_same_path(values.get(key), own.get(key)) for key in differing):
        return False
    return all(theirs <= ours for theirs, ours in zip(_limits(values), _limits(own), strict=True))


def _limits(values: Mapping[str, Any]) -> list[float]:
    return [values[key] or math.inf for key in LENGTH_KEYS]
