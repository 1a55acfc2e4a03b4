"""Chooses the kernels of a training run, prints the choices and records them in the run's folder."""

from asr.stages.context import Context
from asr.training.trainer import Trainer


def choose_for_training(context: Context, trainer: Trainer) -> dict[str, str]:
    """Return the choice for each op, to hand to `use_kernels`. All ranks must call this together."""
    return context.settings.kernels.by_op()
