"""From a training batch's audio or cached features to the augmented features that the model sees."""

import torch
from torch import Tensor, nn

from asr.audio.segments import as_float, read_audio
from asr.audio.silence import trim_silence
from asr.data.batch import Padded
from asr.data.utterance import Utterance
from asr.devices import full_precision
from asr.features.augment import (
    AugmentSettings,
    SpeedPerturbation,
    resample_freely,
    spec_augment,
    stretch_time,
    warp_frequency,
)
from asr.features.base import FrontEndSettings
from asr.seeds import derive_seed


def read_input(utterance: Utterance, settings: FrontEndSettings, compact: bool = False) -> Tensor:
    """Return the samples that an utterance's features are computed from. `compact` allows 16-bit integers."""
    audio = read_audio(utterance, settings.sample_rate, compact)
    return trim_silence(audio, settings.trim_db) if settings.trim_db else audio


def filter_bank(settings: FrontEndSettings) -> nn.Module:
    return settings.build()


class TrainingFrontEnd(nn.Module):
    """Turns a training batch's audio or cached features into the augmented features that the model reads.

    Args:
        features: The front end, and whether batches hold audio or cached features.
        augment: The augmentation.
        dither: Whether the front end may make random draws of its own.
    """

    def __init__(self, features: FrontEndSettings, augment: AugmentSettings, dither: bool = True) -> None:
        super().__init__()
        self.augment = augment
        self.dither = dither
        self.frame_shift = features.frame_shift
        self.from_audio = features.train_from == "audio"
        self.fbank = features.build()
        self.speed = SpeedPerturbation(augment.speed)

    @classmethod
    def without_randomness(cls, features: FrontEndSettings) -> "TrainingFrontEnd":
        """Return a front end that neither augments nor dithers."""
        return cls(features, AugmentSettings(), dither=False)

    def forward(self, inputs: Padded, seed: int) -> Padded:
        """Return the augmented features. They depend only on `inputs` and `seed`."""
        generator = torch.Generator().manual_seed(seed)
        augment = self.augment
        # Resampling is a convolution, and in TF32 it would move log-mel values by up to 0.9.
        with full_precision():
            if self.from_audio:
                inputs = self._compute_features(inputs, seed, generator)
            elif augment.speed:
                inputs = stretch_time(inputs, augment.speed, generator)
            if augment.frequency_warp:
                inputs = warp_frequency(inputs, augment.frequency_warp, generator)
            if augment.frequency_masks or augment.time_masks:
                inputs = spec_augment(inputs, augment, generator)
        return inputs

    def _compute_features(self, audio: Padded, seed: int, generator: torch.Generator) -> Padded:
        audio = Padded(as_float(audio.values), audio.lengths)
        if self.augment.speed and self.augment.any_speed:
            audio = resample_freely(audio, self.augment.speed, generator)
        elif self.augment.speed:
            audio = self.speed(audio, generator)
        dither_seed = derive_seed(seed, "dither") if self.dither else None
        return Padded(*self.fbank(audio.values, audio.lengths, dither_seed))
