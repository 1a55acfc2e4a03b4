"""The interface of a front end, which turns audio into the features that an encoder reads."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn

from asr.errors import UserError, check_choice, check_range


class FrontEnd(nn.Module, ABC):
    """Computes the features of a padded batch of audio, on any device. It is neither trained nor saved."""

    @abstractmethod
    def output_lengths(self, samples: Tensor) -> Tensor:
        """Return the number of feature frames for each number of samples."""

    @abstractmethod
    def forward(self, audio: Tensor, samples: Tensor, seed: int | None = 0) -> tuple[Tensor, Tensor]:
        """Compute the features of a batch. Padding must not change a real frame.

        Args:
            audio: The float32 samples, from -1 to 1, of shape (batch, samples).
            samples: The number of real samples in each utterance, of shape (batch), on the CPU.
            seed: The seed of any random draws, such as dither. None asks for no randomness at all.

        Returns:
            The float32 features, of shape (batch, frames, dimension), and `self.output_lengths(samples)`.
        """


@dataclass(frozen=True)
class FrontEndSettings(ABC):
    """The `features` section of a run's settings. A subclass's fields are further keys of that section.

    A subclass must have two more names, as fields or as properties: `frame_shift`, the seconds from one feature frame
    to the next, and `dimension`, the number of values in each frame.

    Attributes:
        sample_rate: All audio is resampled to this many samples a second.
        train_from: With `cache`, the training features are computed once and stored. With `audio`, they are computed
            on the training device for every batch. Those of dev and test are always stored.
        trim_db: Silence at the edges of an utterance is cut off where it is this many decibels below the loudest
            part. If null, nothing is cut off.
        digital_silence: With `cut`, runs of zeros are taken out of the audio before its features are computed. With
            `keep`, they stay. With `keep_in_corpus`, they stay in the run's own sets, and are taken out of other
            audio, which is how runs of the first release are read.
    """

    sample_rate: int = 16000
    train_from: str = field(default="cache", kw_only=True)
    trim_db: float | None = field(default=None, kw_only=True)
    digital_silence: str = field(default="cut", kw_only=True)

    if TYPE_CHECKING:  # At run time, a property here would become the default of a subclass's field.

        @property
        def frame_shift(self) -> float: ...

        @property
        def dimension(self) -> int: ...

    def __post_init__(self) -> None:
        check_range("sample_rate", self.sample_rate, 4000, 96000)
        check_choice("train_from", self.train_from, "cache", "audio")
        check_range("trim_db", self.trim_db, 0, above=True)
        check_choice("digital_silence", self.digital_silence, "cut", "keep", "keep_in_corpus")
        for name in "frame_shift", "dimension":
            if not hasattr(self, name):
                raise UserError(f"{name} is missing: give {type(self).__name__} a field or a property of that name")
            check_range(name, getattr(self, name), 0, above=True)

    @abstractmethod
    def build(self) -> FrontEnd:
        """Return the module that computes the features."""

    @property
    def cuts_silence(self) -> bool:
        """Whether digital silence is taken out of the audio."""
        return self.digital_silence == "cut"

    def outside_corpus(self) -> Self:
        """Return the settings for audio that is not of the run's own corpus."""
        return replace(self, digital_silence="cut") if self.digital_silence == "keep_in_corpus" else self

    def cache_identity(self) -> dict[str, Any]:
        """Return everything that decides the features' values. Cached features are reused while it stays the same."""
        identity = asdict(self)
        del identity["train_from"]
        del identity["digital_silence"]  # it matters only to some sets, so the features stage adds it to their keys
        identity["_target_"] = f"{type(self).__module__}.{type(self).__qualname__}"
        return identity
