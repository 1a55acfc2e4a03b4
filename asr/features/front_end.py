"""From a training batch's audio or cached features to the augmented features that the model reads."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr.audio.segments import as_float, read_audio
from asr.audio.silence import trim_silence
from asr.data.batch import Padded
from asr.data.utterance import Utterance
from asr.devices import full_precision
from asr.features.acoustics import AddedNoise, Reverberation
from asr.features.augment import (
    AugmentSettings,
    FreeResampling,
    FrequencyWarp,
    SpecAugment,
    SpeedChoices,
    SpeedPerturbation,
    TimeStretch,
)
from asr.features.base import FrontEndSettings
from asr.features.sound_bank import SoundBank
from asr.seeds import derive_seed


def read_input(utterance: Utterance, settings: FrontEndSettings, compact: bool = False) -> Tensor:
    """Return the samples that an utterance's features are computed from. `compact` allows 16-bit integers."""
    audio = read_audio(utterance, settings.sample_rate, compact, settings.cuts_silence)
    return trim_silence(audio, settings.trim_db) if settings.trim_db else audio


class Sounds(NamedTuple):
    """The recordings of `augment.noise` and `augment.reverb`, where those are set."""

    noise: SoundBank | None = None
    responses: SoundBank | None = None


class Draws(NamedTuple):
    """The random numbers that augment one micro-batch, all on the CPU."""

    audio_speed: SpeedChoices | FreeResampling | None
    feature_changes: list[TimeStretch | FrequencyWarp | SpecAugment]  # in the order in which they are applied
    lengths: Tensor  # of the augmented features
    audio_changes: tuple[Reverberation | AddedNoise, ...] = ()  # which follow the change of speed


class TrainingFrontEnd(nn.Module):
    """Turns a training batch's audio or cached features into the augmented features that the model reads.

    Args:
        features: The front end, and whether batches hold audio or cached features.
        augment: The augmentation.
        dither: Whether the front end may make random draws of its own.
        sounds: The noise and the impulse responses. With either, batches hold audio.
    """

    def __init__(
        self, features: FrontEndSettings, augment: AugmentSettings, dither: bool = True, sounds: Sounds | None = None
    ) -> None:
        super().__init__()
        self.sounds = sounds or Sounds()
        self.augment = augment
        self.dither = dither
        self.frame_shift = features.frame_shift
        self.sample_rate = features.sample_rate
        self.dimension = features.dimension
        # A recipe that is tuned for cached features keeps its stretch of them, so that noise is the only change.
        self.resamples = features.train_from == "audio"
        self.from_audio = self.resamples or augment.mixes_sounds
        self.fbank = features.build()
        self.speed = SpeedPerturbation(augment.speed)

    @classmethod
    def without_randomness(cls, features: FrontEndSettings) -> "TrainingFrontEnd":
        """Return a front end that neither augments nor dithers."""
        return cls(features, AugmentSettings(), dither=False)

    def seconds(self, lengths: Tensor) -> float:
        """Return the seconds of audio in inputs of these lengths, which count samples or cached frames."""
        total = int(lengths.sum())
        return total / self.sample_rate if self.from_audio else total * self.frame_shift

    def draw(self, lengths: Tensor, seed: int) -> Draws:
        """Draw the augmentation of a micro-batch whose inputs have these lengths, without touching the device."""
        # A run's results depend on the order of these draws.
        generator = torch.Generator().manual_seed(seed)
        augment = self.augment
        audio_speed = None
        changes: list[TimeStretch | FrequencyWarp | SpecAugment] = []
        audio_changes: tuple[Reverberation | AddedNoise, ...] = ()
        if self.from_audio:
            audio_speed = self._draw_audio_speed(lengths, generator)
            samples = lengths if audio_speed is None else audio_speed.lengths
            audio_changes = tuple(change for change in self._draw_sounds(samples, seed) if change is not None)
            lengths = self.fbank.output_lengths(samples)
        if augment.speed and not self.resamples:
            stretch = TimeStretch.draw(lengths, augment.speed, generator)
            changes.append(stretch)
            lengths = stretch.lengths
        if augment.frequency_warp:
            changes.append(FrequencyWarp.draw(len(lengths), augment.frequency_warp, generator))
        if augment.frequency_masks or augment.time_masks:
            changes.append(SpecAugment.draw(lengths, self.dimension, augment, generator))
        return Draws(audio_speed, changes, lengths, audio_changes)

    def _draw_sounds(self, samples: Tensor, seed: int) -> Iterator[Reverberation | AddedNoise | None]:
        # Each has a stream of its own, so that turning it on leaves all other draws as they were.
        augment = self.augment
        if self.sounds.responses is not None:
            generator = torch.Generator().manual_seed(derive_seed(seed, "reverb"))
            yield Reverberation.draw(len(samples), self.sounds.responses, augment.reverb_share, generator)
        if self.sounds.noise is not None:
            generator = torch.Generator().manual_seed(derive_seed(seed, "noise"))
            yield AddedNoise.draw(samples, self.sounds.noise, augment.noise_share, augment.noise_snr, generator)

    def _draw_audio_speed(self, samples: Tensor, generator: torch.Generator) -> SpeedChoices | FreeResampling | None:
        if not (self.augment.speed and self.resamples):
            return None
        if self.augment.any_speed:
            return FreeResampling.draw(samples, self.augment.speed, generator)
        return self.speed.draw(samples, generator)

    def forward(self, inputs: Padded, seed: int, draws: Draws | None = None) -> Padded:
        """Return the augmented features. `draws` is `self.draw(inputs.lengths, seed)`, if the caller has it already."""
        if draws is None:
            draws = self.draw(inputs.lengths, seed)
        # Resampling is a convolution, and in TF32 it would move log-mel values by up to 0.9.
        with full_precision():
            features = self._compute_features(inputs, seed, draws) if self.from_audio else inputs
            for change in draws.feature_changes:
                features = change.apply(features)
        return features

    def _compute_features(self, audio: Padded, seed: int, draws: Draws) -> Padded:
        audio = Padded(as_float(audio.values), audio.lengths)
        if isinstance(draws.audio_speed, FreeResampling):
            audio = draws.audio_speed.apply(audio)
        elif draws.audio_speed is not None:
            audio = self.speed(audio, draws.audio_speed)
        for change in draws.audio_changes:
            audio = change.apply(audio)
        dither_seed = derive_seed(seed, "dither") if self.dither else None
        return Padded(*self.fbank(audio.values, audio.lengths, dither_seed))
