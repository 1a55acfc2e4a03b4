"""The interface of a front end, which turns audio into the features that an encoder reads."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from asr.errors import UserError, check_choice, check_range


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
    """

    sample_rate: int = 16000
    train_from: str = field(default="cache", kw_only=True)
    trim_db: float | None = field(default=None, kw_only=True)

    if TYPE_CHECKING:  # At run time, a property here would become the default of a subclass's field.

        @property
        def frame_shift(self) -> float: ...

        @property
        def dimension(self) -> int: ...

    def __post_init__(self) -> None:
        check_range("sample_rate", self.sample_rate, 4000, 96000)
        check_choice("train_from", self.train_from, "cache", "audio")
        check_range("trim_db", self.trim_db, 0, above=True)
        for name in "frame_shift", "dimension":
            if not hasattr(self, name):
                raise UserError(f"{name} is missing: give {type(self).__name__} a field or a property of that name")
            check_range(name, getattr(self, name), 0, above=True)

    @abstractmethod
    def build(self) -> nn.Module:
        """Return the module that computes the features. It is neither trained nor saved.

        It is called as `module(audio, samples, seed)`:

        - `audio` is a padded float32 batch (B, N) with values from -1 to 1, on the module's device.
        - `samples` (B) holds each utterance's length, on the CPU.
        - `seed` is for random draws such as dither. It must have a default, which is used outside training.
          None asks for no randomness at all.

        It returns float32 features (B, T, dimension), and each utterance's number of frames (B) on the CPU. Padding
        must not change a real frame.
        """

    def cache_identity(self) -> dict[str, Any]:
        """Return everything that decides the features' values. Cached features are reused while it stays the same."""
        identity = asdict(self)
        del identity["train_from"]
        identity["_target_"] = f"{type(self).__module__}.{type(self).__qualname__}"
        return identity
