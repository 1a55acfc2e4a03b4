"""From a training batch's audio or cached features to the augmented features that the model sees."""

import torch
from torch import Tensor, nn

from asr.audio.segments import as_float, read_audio
from asr.audio.silence import trim_silence
from asr.data.batch import Padded
from asr.data.utterance import Utterance
from asr.features.augment import (
    AugmentSettings,
    SpeedPerturbation,
    resample_freely,
    spec_augment,
    stretch_time,
    warp_frequency,
)
from asr.features.fbank import Fbank, FeatureSettings
from asr.features.mlperf_fbank import MlperfFbank
from asr.seeds import derive_seed


def read_input(utterance: Utterance, settings: FeatureSettings, compact: bool = False) -> Tensor:
    """The samples that features are computed from."""
    audio = read_audio(utterance, settings.sample_rate, compact)
    return trim_silence(audio, settings.trim_db) if settings.trim_db else audio


def filter_bank(settings: FeatureSettings) -> nn.Module:
    return MlperfFbank(settings) if settings.kind == "mlperf" else Fbank(settings)


class TrainingFrontEnd(nn.Module):
    def __init__(self, features: FeatureSettings, augment: AugmentSettings) -> None:
        super().__init__()
        self.augment, self.from_audio = augment, features.train_from == "audio"
        self.fbank, self.speed = filter_bank(features), SpeedPerturbation(augment.speed)

    def forward(self, inputs: Padded, seed: int) -> Padded:
        generator, augment = torch.Generator().manual_seed(seed), self.augment
        if self.from_audio:
            inputs = Padded(as_float(inputs.values), inputs.lengths)
            if augment.speed and augment.any_speed:
                inputs = resample_freely(inputs, augment.speed, generator)
            elif augment.speed:
                inputs = self.speed(inputs, generator)
            inputs = Padded(*self.fbank(inputs.values, inputs.lengths, derive_seed(seed, "dither")))
        elif augment.speed:
            inputs = stretch_time(inputs, augment.speed, generator)
        if augment.frequency_warp:
            inputs = warp_frequency(inputs, augment.frequency_warp, generator)
        return spec_augment(inputs, augment, generator) if augment.frequency_masks or augment.time_masks else inputs
