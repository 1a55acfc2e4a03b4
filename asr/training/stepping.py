"""Tells Kaldi's optimizers what they need to know of a batch beyond its gradient."""

from collections.abc import Callable

from asr.optim import NaturalGradientSgd, Pipeline, SgdMaxChange


def describe_layers(optimizer: Pipeline) -> list[str]:
    """Return the lines that say what natural gradient does with each layer. Other optimizers have none."""
    return optimizer.describe_layers() if isinstance(optimizer, NaturalGradientSgd) else []


def takes_two_passes(optimizer: Pipeline) -> bool:
    """Return whether the coming step needs its batch twice, for backstitch."""
    return isinstance(optimizer, NaturalGradientSgd) and optimizer.backstitches_next


def step(optimizer: Pipeline, sequences: float, loss_scale: float, repeat: Callable[[], None]) -> None:
    """Take a step on the gradients that have been computed.

    Args:
        optimizer: Any optimizer.
        sequences: The utterances of all ranks, divided by what the gradients have been divided by.
        loss_scale: What this rank's summed losses were multiplied by for their backward passes.
        repeat: Computes the gradients again, at the weights of that moment.
    """
    if isinstance(optimizer, SgdMaxChange):
        optimizer.sequences = sequences
    if isinstance(optimizer, NaturalGradientSgd):
        optimizer.loss_scale = loss_scale
    if takes_two_passes(optimizer):
        passes = iter([lambda: None, repeat])  # the first one's gradients are there already
        optimizer.step(lambda: next(passes)())
    else:
        optimizer.step()
