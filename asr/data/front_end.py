"""From a training batch's audio or cached features to the augmented features that the model sees."""

import torch
from torch import nn

from asr.data.audio import as_float
from asr.data.augment import AugmentSettings, SpeedPerturbation, spec_augment, stretch_time, warp_frequency
from asr.data.batch import Padded
from asr.data.fbank import Fbank, FeatureSettings


class TrainingFrontEnd(nn.Module):
    def __init__(self, features: FeatureSettings, augment: AugmentSettings) -> None:
        super().__init__()
        self.augment, self.from_audio = augment, features.train_from == "audio"
        self.fbank, self.speed = Fbank(features), SpeedPerturbation(augment.speed)

    def forward(self, inputs: Padded, seed: int) -> Padded:
        generator, augment = torch.Generator().manual_seed(seed), self.augment
        if self.from_audio:
            inputs = Padded(as_float(inputs.values), inputs.lengths)
            inputs = self.speed(inputs, generator) if augment.speed else inputs
            inputs = Padded(*self.fbank(inputs.values, inputs.lengths))
        elif augment.speed:
            inputs = stretch_time(inputs, augment.speed, generator)
        if augment.frequency_warp:
            inputs = warp_frequency(inputs, augment.frequency_warp, generator)
        return spec_augment(inputs, augment, generator) if augment.frequency_masks or augment.time_masks else inputs
