"""A model family, as the stages see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from asr.criteria import Criterion
from asr.data.batch import SpeechDataset
from asr.data.utterance import Utterance
from asr.inference.transcriber import FindWords
from asr.runs.kept import keep_lengths
from asr.stages import prepare
from asr.stages.cache import Entry
from asr.stages.context import Context

Weights = tuple[int, float]  # an LM weight and an insertion penalty
Hypotheses = dict[Weights | None, list[str]]  # one utterance's words, under None where nothing is swept


class Checked(NamedTuple):
    """One batch of a validation."""

    words: dict[str, list[str]]
    loss: float  # summed, without regularisers
    frames: int  # of the utterances that the loss covers
    unalignable: list[str]  # the others

    @classmethod
    def of(cls, words: dict[str, list[str]], losses: Tensor, frames: Tensor, fits: Tensor) -> "Checked":
        left_out = [name for name, fit in zip(words, fits.tolist(), strict=True) if not fit]
        return cls(words, float(losses.sum()), int(frames[fits.cpu()].sum()), left_out)


@dataclass(frozen=True)
class Family(ABC):
    """`lang` is whatever the family makes of the training text. It has `save(folder)`."""

    context: Context

    @abstractmethod
    def lang_entry(self) -> Entry: ...

    @abstractmethod
    def make_lang(self) -> None:
        """Stage 3."""

    @abstractmethod
    def read_lang(self, folder: Path) -> Any: ...

    def cached_lang(self) -> Any:
        entry = self.lang_entry()
        entry.result()
        return self.read_lang(entry.folder)

    def store_lang(self, lang: Any) -> None:
        """Put into the run's folder what its model cannot be used without."""
        lang.save(self.context.folder.lang)
        self.store_for_transcribing(lang)

    def store_for_transcribing(self, lang: Any) -> None:
        """The part of that which a later decoding may change."""
        keep_lengths(self.context.folder, prepare.lengths(self.context))
        self.keep_lm(lang)

    @abstractmethod
    def keep_lm(self, lang: Any) -> None: ...

    @abstractmethod
    def training_data(self) -> dict[str, str]:
        """Fingerprints of the files that the weights depend on."""

    def decoding_data(self, lang: Any) -> dict[str, str]:
        """Fingerprints of what the transcripts depend on, besides the model, the set and the settings."""
        return {}

    @abstractmethod
    def model(self, lang: Any) -> nn.Module: ...

    @abstractmethod
    def criterion(self, lang: Any) -> Criterion: ...

    @abstractmethod
    def dataset(
        self, lang: Any, utterances: Sequence[Utterance], read: Callable[[int], Tensor], training: bool
    ) -> SpeechDataset: ...

    @abstractmethod
    def validator(self, lang: Any, dataset: SpeechDataset) -> Callable[[Any], Iterator[Checked]]:
        """A quick decoding of `dataset` by the model that it is given."""

    @abstractmethod
    def decode(self, lang: Any, model: Any, dataset: SpeechDataset) -> Iterator[tuple[str, Hypotheses]]: ...

    @abstractmethod
    def word_finder(self, lang: Any, model: Any, other_lm: bool) -> FindWords:
        """For transcribing, from the run's folder alone. With `other_lm`, lm.arpa replaces the model kept there."""
