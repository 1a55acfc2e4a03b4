"""train.rank_invariant: turning off all that depends on how a batch is divided."""

from dataclasses import replace

from torch import nn

from asr.features.augment import AugmentSettings
from asr.features.fbank import FeatureSettings
from asr.features.front_end import TrainingFrontEnd
from asr.features.mlperf_fbank import MlperfFbank
from asr.models.chain import ChainModel


def plain_front_end(features: FeatureSettings) -> TrainingFrontEnd:
    front_end = TrainingFrontEnd(features, AugmentSettings())
    if isinstance(front_end.fbank, MlperfFbank):
        front_end.fbank.dither = 0.0
    return front_end


def disable_randomness(model: nn.Module) -> None:
    """No dropout and no batch statistics. The model itself stays in training mode, which keeps its second head."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            module.dropout = 0.0
        module.training = module is model or isinstance(module, nn.RNNBase)
    if isinstance(model, ChainModel):
        model.settings = replace(model.settings, dropout=0.0)
