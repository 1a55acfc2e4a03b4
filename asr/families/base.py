"""The interface of a model family, and the plain inputs that a family is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar, cast

from torch import Tensor

from asr.criteria import Criterion
from asr.data.batch import Batch, SpeechDataset
from asr.data.utterance import Utterance
from asr.data.utterance_table import UtteranceTable
from asr.errors import UserError
from asr.families.profile import Profile
from asr.families.transfer import SharedRows
from asr.inference.decoding import DecodedBatch, Decoder, ModelT
from asr.runs import RunFolder
from asr.settings import ModelSettings
from asr.settings.keys import is_under
from asr.text import arpa
from asr.text.scoring_rule import ScoringRule


class Lang(Protocol):
    """What a family makes of the training text, such as a tokenizer, or a lexicon with its graphs."""

    def save(self, folder: Path) -> None: ...


LangT = TypeVar("LangT", bound=Lang)


@dataclass(frozen=True)
class PreparedCorpus:
    """The text of a corpus after the prepare stage.

    Attributes:
        train: The training utterances.
        dev: The dev utterances. A family only reports on them, and learns nothing from them.
        fingerprints: A fingerprint of the content of "train", "dev", "test" and "lexicon", for cache keys.
        lexicon: The file of the corpus's own lexicon, if it has one.
        normalise: Does to any other text what was done to the transcripts.
        normalisation: The settings of `normalise`, for cache keys.
    """

    train: UtteranceTable
    dev: UtteranceTable
    fingerprints: Mapping[str, str]
    lexicon: Path | None
    normalise: Callable[[str], str]
    normalisation: Mapping[str, str]

    def training_texts(self) -> list[str]:
        return [utterance.text for utterance in self.train]


class SourceRun(NamedTuple):
    """The run that a fine-tuned run may take its lang from.

    Attributes:
        folder: The folder of that run.
        settings: The settings of its model.
        is_own: Whether it is the fine-tuned run itself, which is being resumed. Its lang is then binding.
    """

    folder: RunFolder
    settings: ModelSettings
    is_own: bool = False


class Spelling(NamedTuple):
    """A model's units, as far as the data report needs them.

    Attributes:
        kind: A name for the units, such as "phones".
        symbols: All units.
        split: Splits a transcript into words.
        labels: Returns the fewest labels that a word takes, and whether the units can spell it at all.
        frames_per_label: The feature frames that each label needs, or None if a frame can emit several labels.
    """

    kind: str
    symbols: list[str]
    split: Callable[[str], list[str]]
    labels: Callable[[str], tuple[int, bool]]
    frames_per_label: int | None


class Family(ABC, Generic[LangT, ModelT]):
    """All that differs between kinds of model: the lang, the model, the criterion and the decoder.

    A family must define the abstract methods and the first three attributes. The other methods add a language
    model, fine-tuning and automatic settings. The constructor may refuse settings by raising `UserError`.

    Attributes:
        description: The family's name in messages, such as "a transducer".
        example_recipe: A recipe that messages recommend for this family.
        decode_methods: The values of `decode.method` that the family's decoder takes.
        head_choice: The choice of `model` that `encoder=NAME` brings with it where a recipe's model takes no encoder.
        training_heads: The modules that serve training only. A fine-tuned model or its source may lack them.
        export_obstacle: The reason why sherpa-onnx can run no model of this family, or None if it can.
        even_lm_weight: The LM weight at which acoustic and LM scores count equally. Ties in a sweep go to the nearest.
        least_hours: The hours of speech with an open vocabulary below which a model from scratch is of little use.
        cure_for_little_data: What to do about that, besides fine-tuning.
    """

    description: ClassVar[str]
    example_recipe: ClassVar[str]
    decode_methods: ClassVar[tuple[str, ...]]
    head_choice: ClassVar[str | None] = None
    training_heads: ClassVar[tuple[str, ...]] = ()
    export_obstacle: ClassVar[str | None] = "there is no export for its family"
    even_lm_weight: ClassVar[float] = 1
    least_hours: ClassVar[float] = 10.0
    cure_for_little_data: ClassVar[str] = "use custom/tdnn, which needs less speech"

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings

    def idle_settings(self) -> dict[str, str]:
        """Return the keys and sections that have no effect on this run, each with the end of a sentence on why."""
        return {"decode.copy_warp": "with decode.copies=1"} if self.settings.decode.copies == 1 else {}

    # The lang

    def training_data(self, corpus: PreparedCorpus) -> dict[str, str]:
        """Return fingerprints of the data that the weights depend on. A run is resumed only if they are unchanged."""
        return {"train": corpus.fingerprints["train"]}

    @abstractmethod
    def make_lang(self, corpus: PreparedCorpus, source: SourceRun | None) -> LangT:
        """Make the lang unless it is in the cache, report on it, and return it. This is the work of the lang stage."""

    @abstractmethod
    def cached_lang(self, corpus: PreparedCorpus, source: SourceRun | None) -> LangT:
        """Return the lang that `make_lang` has made. Raises `UserError` if that has not run."""

    @abstractmethod
    def read_lang(self, folder: Path) -> LangT:
        """Read a lang that was saved in `folder`."""

    def write_lang(self, lang: LangT, folder: Path) -> None:
        """Save a lang in `folder`, for `read_lang`."""
        lang.save(folder)

    @abstractmethod
    def spelling(self, lang: LangT) -> Spelling:
        """Describe the units for the data report."""

    # Training

    @abstractmethod
    def output_sizes(self, lang: LangT) -> tuple[int, int]:
        """Return the number of classes of the model's main head, and of its second head."""

    def build_model(self, classes: int, second_head_classes: int) -> ModelT:
        """Return a new model with random weights. It gets a second head only if the loss has a use for one."""
        if not getattr(self.settings.loss, "has_second_head", False):
            second_head_classes = 0
        model = self.settings.model.build(self.settings.features.dimension, classes, second_head_classes)
        return cast(ModelT, model)  # `family_of` has checked that the model is of this family

    @abstractmethod
    def criterion(self, lang: LangT) -> Criterion:
        """Return the objective that the trainer minimises."""

    def check_longest(self, lang: LangT, utterance_id: str, seconds: float) -> None:
        """Raise `UserError` if the criterion cannot take the longest training utterance, which lasts `seconds`."""

    @abstractmethod
    def dataset(
        self, lang: LangT, utterances: Sequence[Utterance], read: Callable[[int], Tensor], training: bool
    ) -> SpeechDataset:
        """Return a data set whose batches hold the family's targets. `read` gives an utterance's input by its index."""

    @abstractmethod
    def validation_losses(
        self, lang: LangT, model: ModelT, batch: Batch, decoded: DecodedBatch
    ) -> tuple[Tensor, Tensor]:
        """Return each utterance's loss without regularisers, and whether its transcript has a path.

        An utterance without a path has a loss of 0.
        """

    # Decoding. The three methods set up the same decoder, and differ in its settings and its language model.

    @abstractmethod
    def decoder(self, lang: LangT, corpus: PreparedCorpus) -> Decoder[ModelT]:
        """Return the decoder of the decode stage."""

    def validation_decoder(self, lang: LangT, corpus: PreparedCorpus) -> Decoder[ModelT]:
        """Return the decoder of validation, which should be quick and sweeps no weights."""
        return self.decoder(lang, corpus)

    @abstractmethod
    def stored_decoder(self, lang: LangT, folder: RunFolder, other_lm: bool) -> Decoder[ModelT]:
        """Return the decoder of transcription, which needs only the run's folder and sweeps no weights.

        With `other_lm`, `lm.arpa` replaces the language model that the folder keeps.
        """

    def with_other_rescoring(self, decoder: Decoder[ModelT], folder: RunFolder) -> Decoder[ModelT]:
        """Return the decoder of the folder's own language model, changed to rescore as `lm.rescore_arpa` says."""
        raise UserError(f"lm.rescore_arpa: {self.description} has no lattices to rescore. Use lm.arpa.")

    def scoring_rule(self, normalise: Callable[[str], str], normalisation: Mapping[str, str]) -> ScoringRule:
        """Return what is done to references and hypotheses, given how a corpus normalises its transcripts.

        A model whose units come from such transcripts writes in their form, so by default nothing is.
        """
        return ScoringRule()

    def uses_lm(self) -> bool:
        """Return whether the decode stage uses the `lm` section."""
        return False

    def named_files(self) -> dict[str, str]:
        """Return the paths or addresses of the lexicon and the language models that the run uses, by their keys."""
        lm = self.settings.lm
        names = {"lang.lexicon": self.settings.lang.lexicon}
        if self.uses_lm():
            names |= {f"lm.{key}": getattr(lm, key) for key in ("arpa", "corpus", "text", "rescore_arpa")}
        idle = self.idle_settings()
        return {key: name for key, name in names.items() if name and not any(is_under(key, each) for each in idle)}

    def check_lm_size(self) -> None:
        """Raise `UserError` if an ARPA file on disk is over its limit. Only the file's header is read."""
        for key, name in self.named_files().items():
            if key.endswith("arpa") and Path(name).expanduser().is_file():
                arpa.check_size(Path(name).expanduser(), self.settings.lm.max_ngrams)

    def decoding_data(self, lang: LangT, corpus: PreparedCorpus) -> Mapping[str, str | None]:
        """Return fingerprints of the language model. A set is decoded again when they change."""
        return {}

    def keep_lm(self, lang: LangT, corpus: PreparedCorpus, folder: RunFolder) -> None:
        """Copy the language model of the decode stage into the run's folder, for `stored_decoder`."""

    # Fine-tuning and automatic settings

    def shared_rows(self, lang: LangT, source_lang: LangT) -> SharedRows:
        """Return which rows of the source's output layers stand for the same units in the new model."""
        raise UserError(f"train.init_from: {self.description} cannot be fine-tuned. Train it from scratch.")

    def learnt_words(self, lang: LangT) -> Sequence[str]:
        """Return the words or units that a model knows. A fine-tuned run takes over their case."""
        return self.spelling(lang).symbols

    def automatic_settings(
        self, profile: Profile, normalise: Callable[[str], str], source: SourceRun | None
    ) -> dict[str, object]:
        """Return a value, by dotted key, for each of the family's own settings that a recipe may leave `auto`."""
        return {}
