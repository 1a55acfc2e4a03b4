"""Describes the training data by the figures from which automatic settings are chosen."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from asr.text.scripts import is_unspaced

if TYPE_CHECKING:
    from asr.corpora.clips import Clip  # which loads lhotse

TELEPHONE_SAMPLE_RATE = 8000
TOLERATED_TOO_FAST = 0.005  # the share of utterances that may have more labels than frames
_SAMPLE_SIZE = 5000  # units are tried on at most this many utterances
_OPEN_VOCABULARY = 0.05  # the least share of new words
_HIGHEST_SPEED = 1.15  # that of the standard speed perturbation


class Sampled(NamedTuple):
    """One of the utterances that units are tried on."""

    text: str
    duration: float


@dataclass(frozen=True)
class Profile:
    """The figures of a custom corpus's training utterances, before their text is normalised for good.

    Attributes:
        durations: The seconds of each utterance.
        narrow_seconds: The seconds that were recorded at a telephone's sample rate.
        words: How often each word occurs.
        sample: Evenly spaced utterances, few enough to try a tokenizer on.
    """

    durations: list[float]
    narrow_seconds: float
    words: Counter[str]
    sample: list[Sampled]

    @classmethod
    def of(cls, clips: Sequence["Clip"]) -> "Profile":
        return cls(
            durations=[clip.duration for clip in clips],
            narrow_seconds=sum(clip.duration for clip in clips if clip.probe.sample_rate <= TELEPHONE_SAMPLE_RATE),
            words=Counter(chain.from_iterable(clip.text.split() for clip in clips)),
            sample=[Sampled(clip.text, clip.duration) for clip in clips[:: math.ceil(len(clips) / _SAMPLE_SIZE)]],
        )

    @cached_property
    def seconds(self) -> float:
        return sum(self.durations)

    @property
    def hours(self) -> float:
        return self.seconds / 3600

    @cached_property
    def is_unspaced(self) -> bool:
        """Whether the text is in a script without spaces and is not cut into words, so that most "words" are new."""
        lengths = [len(word) for clip in self.sample for word in clip.text.split()]
        in_such_a_script = is_unspaced(" ".join(clip.text for clip in self.sample))
        return in_such_a_script and sum(lengths) > 3 * len(lengths) and not self.has_closed_vocabulary

    @cached_property
    def has_closed_vocabulary(self) -> bool:
        """Whether there are few words, and new text is unlikely to hold another."""
        return len(self.words) <= 500 and self.share_of_new_words <= 0.02

    @cached_property
    def share_of_new_words(self) -> float:
        """The chance that the next word is new, estimated by the share of words that were seen once (Good, 1953)."""
        seen_once = [word for word, count in self.words.items() if count == 1]
        return len(seen_once) / max(self.words.total(), 1)

    @property
    def has_open_vocabulary(self) -> bool:
        """Whether so many words of new text will be new that a model must be able to spell."""
        return self.share_of_new_words >= _OPEN_VOCABULARY

    @cached_property
    def is_narrowband(self) -> bool:
        """Whether nearly all of the audio was recorded at a telephone's sample rate."""
        return self.narrow_seconds > 0.9 * self.seconds

    def describe(self) -> str:
        amount = f"{self.hours:.1f} hours" if self.hours >= 2 else f"{self.seconds / 60:.1f} minutes"
        band = " at 8 kHz" if self.is_narrowband else ""
        return f"{len(self.durations)} training utterances ({amount}{band}, {len(self.words)} different words)"

    def share_too_fast(self, label_counts: Sequence[int], frame_shift: float, subsampling: int) -> float:
        """Return the share of the sample's utterances that, when sped up, have more labels than output frames."""
        frames = [math.ceil(clip.duration / _HIGHEST_SPEED / frame_shift / subsampling) for clip in self.sample]
        too_fast = [count for count, room in zip(label_counts, frames, strict=True) if count > room]
        return len(too_fast) / len(label_counts)
