"""The settings that follow from the training data: rules of thumb, by key. docs/own-data.md lists them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from asr.corpora.intake import Clip
from asr.errors import UserError
from asr.features.fbank import FRAME_SHIFT, FeatureSettings
from asr.text.normalise import is_unspaced
from asr.text.units import Units, UnitSettings

_TELEPHONE_RATE = 8000
_SAMPLE = 5000  # utterances on which units are tried
_TOKEN_FRAMES = 4  # of features, for each token of a transducer
_PHONE_FRAMES = 3  # and for each phone of a chain model
_FASTEST = 1.15  # speed of augmentation
_TOO_FAST_SHARE = 0.005
_FEWEST_STEPS = 1500

# By hours of training data. The first two are tdnnf_small and tdnnf_medium, and chain_small and chain_medium.
_HOURS = 2, 30, 300
_TRANSDUCERS = {
    "channels": (24, 16, 32, 64),
    "width": (192, 256, 512, 1024),
    "bottleneck": (64, 64, 96, 160),
    "dilations": ([1, 2, 2, 3, 3], [1, 1, 1, 2, 2, 3, 3], [1] * 4 + [2] * 3 + [3] * 3, [1] * 5 + [2] * 5 + [3] * 4),
    "embedding": (32, 64, 128, 256),
    "joint_width": (128, 96, 256, 512),
    "predictor_masking": (0.8, 0.2, 0.0, 0.0),
}
_CHAINS = {
    "channels": (32, 16, 32, 64),
    "width": (192, 256, 512, 1024),
    "bottleneck": (48, 64, 96, 128),
    "head_bottleneck": (64, 96, 192, 256),
    "dilations": ([1, 1, 1, 1, 2], [1, 1, 1, 2, 2, 3, 3], [1] * 5 + [2] * 3 + [3] * 2, [1] * 8 + [2] * 4 + [3] * 2),
    "dropout": (0.2, 0.1, 0.1, 0.1),
}
# Every key that `choose` can give, with a value that is valid for it.
STAND_INS: dict[str, Any] = {f"model.{key}": values[0] for key, values in (_CHAINS | _TRANSDUCERS).items()} | {
    "model.input_bins": None, "units.kind": "char", "units.pieces": 500, "units.algorithm": "unigram",
    "features.train_from": "cache", "features.sample_rate": 16000,
    "train.epochs": 1, "train.batch_seconds": 1, "train.validate_epochs": 1, "train.workers": 0,
    "train.max_seconds": 40, "lang.lexicon": "letters", "lang.split_words": False, "lang.min_count": 1,
    "lang.phone_order": 2, "decode.choose_by": "wer",
}  # fmt: skip


@dataclass(frozen=True)
class Profile:
    clips: Sequence[Clip]

    @cached_property
    def seconds(self) -> float:
        return sum(clip.duration for clip in self.clips)

    @property
    def hours(self) -> float:
        return self.seconds / 3600

    @cached_property
    def words(self) -> Counter[str]:
        return Counter(word for clip in self.clips for word in clip.text.split())

    @cached_property
    def sample(self) -> Sequence[Clip]:
        return self.clips[:: math.ceil(len(self.clips) / _SAMPLE)]

    @cached_property
    def is_unspaced(self) -> bool:
        """Lines are hardly cut into words, so nearly every "word" is new."""
        lengths = [len(word) for clip in self.sample for word in clip.text.split()]
        in_script = is_unspaced(" ".join(clip.text for clip in self.sample))
        return in_script and sum(lengths) > 3 * len(lengths) and not self.has_closed_vocabulary

    @cached_property
    def has_closed_vocabulary(self) -> bool:
        """The share of words that were seen once is the chance that the next one is new (Good, 1953)."""
        once = sum(count == 1 for count in self.words.values())
        return len(self.words) <= 500 and once <= 0.02 * self.words.total()

    @cached_property
    def is_narrowband(self) -> bool:
        return sum(clip.duration for clip in self.clips if clip.probe.rate <= _TELEPHONE_RATE) > 0.9 * self.seconds

    def describe(self) -> str:
        amount = f"{self.hours:.1f} hours" if self.hours >= 2 else f"{self.seconds / 60:.1f} minutes"
        band = " at 8 kHz" * self.is_narrowband
        return f"{len(self.clips)} training utterances ({amount}{band}, {len(self.words)} different words)"

    def too_fast(self, labels: Sequence[int], label_frames: int) -> float:
        """The share of the sample's utterances that can have fewer frames than these labels."""
        frames = (math.ceil(clip.duration / _FASTEST / FRAME_SHIFT / label_frames) for clip in self.sample)
        return sum(count > room for count, room in zip(labels, frames, strict=True)) / len(labels)


def choose(profile: Profile, family: str, features: FeatureSettings) -> dict[str, Any]:
    size = sum(profile.hours >= hours for hours in _HOURS)
    models = _CHAINS if family == "chain" else _TRANSDUCERS
    own = _for_chain(profile) if family == "chain" else _for_transducer(profile, features)
    return {f"model.{key}": values[size] for key, values in models.items()} | own | _for_training(profile)


def _for_training(profile: Profile) -> dict[str, Any]:
    hours, mean = profile.hours, profile.seconds / len(profile.clips)
    batch = max(1, round(min(max(8 * mean, 10, 30 * math.sqrt(hours)), profile.seconds / 10, 1000)))
    epochs = min(max(45 / math.sqrt(hours), 20), 60)
    epochs = round(max(epochs, min(_FEWEST_STEPS * batch / profile.seconds, 150)))
    longest = max(clip.duration for clip in profile.clips)
    return {
        "features.train_from": "cache" if hours < _HOURS[1] else "audio",
        "train.epochs": epochs,
        "train.batch_seconds": batch,
        "train.validate_epochs": max(1, epochs // 10),
        "train.workers": 0 if hours < _HOURS[1] else None,
        # Long recordings are left out only where that loses little.
        "train.max_seconds": 40 if _seconds_over(profile, 40) <= 0.1 * profile.seconds else math.ceil(longest),
    }


def _seconds_over(profile: Profile, limit: float) -> float:
    return sum(clip.duration for clip in profile.clips if clip.duration > limit)


def _for_transducer(profile: Profile, features: FeatureSettings) -> dict[str, Any]:
    units = _units(profile)
    return {
        "units.kind": units.kind,
        "units.pieces": units.pieces,
        "units.algorithm": units.algorithm,
        "model.input_bins": _bins_below(features, _TELEPHONE_RATE / 2 - 300) if profile.is_narrowband else None,
    }


def _bins_below(features: FeatureSettings, frequency: float) -> int:
    first_above = round(frequency / features.sample_rate * features.fft_size)
    return int((features.mel_filters()[:, first_above:].sum(1) == 0).sum())


def _units(profile: Profile) -> UnitSettings:
    """The shortest units that leave each token a frame, from a size that the amount of text can teach."""
    letters = len({letter for word in profile.words for letter in word})
    fewest = letters + (36 if profile.hours < 10 else 228 if profile.hours < 100 else 472)
    if profile.has_closed_vocabulary:
        return UnitSettings("word", fewest)
    if profile.is_unspaced or letters > 500:
        return UnitSettings("char", fewest)
    texts, tried = [clip.text for clip in profile.sample], {}
    pieces = [UnitSettings("sentencepiece", fewest * factor) for factor in (1, 2, 4)]
    for settings in *pieces, UnitSettings("char", fewest), UnitSettings("word", fewest):
        try:
            units = Units.fit(texts, settings)
        except UserError:  # too little text for so many pieces
            continue
        tried[settings] = profile.too_fast([len(units.encode(text)) for text in texts], _TOKEN_FRAMES)
        if tried[settings] <= _TOO_FAST_SHARE:
            return settings
    # Whole words cannot spell a new one, so they are the last resort.
    return min(tried, key=lambda each: tried[each] + 0.1 * (each.kind == "word"))


def _for_chain(profile: Profile) -> dict[str, Any]:
    letters = [len(clip.text.replace(" ", "")) for clip in profile.sample]
    whole_words = profile.has_closed_vocabulary or profile.too_fast(letters, _PHONE_FRAMES) > 4 * _TOO_FAST_SHARE
    return {
        "features.sample_rate": _TELEPHONE_RATE if profile.is_narrowband else 16000,
        "lang.lexicon": "words" if whole_words else "letters",
        "lang.split_words": profile.is_unspaced,
        "lang.min_count": 50.0 if profile.hours < _HOURS[0] else 100.0,
        "lang.phone_order": 2 if profile.hours < _HOURS[0] else 3 if profile.hours < _HOURS[1] else 4,
        "decode.choose_by": "cer" if profile.is_unspaced else "wer",
    }
