"""Turns off all that depends on how a batch is split, for `train.rank_invariant`."""

from torch import nn

from asr.features.base import FrontEndSettings
from asr.features.front_end import TrainingFrontEnd


def plain_front_end(features: FrontEndSettings) -> TrainingFrontEnd:
    """Return a front end that neither augments nor dithers."""
    return TrainingFrontEnd.without_randomness(features)


def disable_randomness(model: nn.Module) -> None:
    """Turn off dropout and batch statistics. The model itself stays in training mode, which keeps its second head."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            module.dropout = 0.0
        module.training = module is model or isinstance(module, nn.RNNBase)
