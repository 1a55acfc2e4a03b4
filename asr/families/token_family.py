"""What the families share whose models emit the tokens of a tokenizer."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path

from asr.families import transducer_lang
from asr.families.base import Family, PreparedCorpus, SourceRun, Spelling
from asr.families.lang_checksums import verify_checksums, write_checksums
from asr.families.profile import Profile
from asr.inference.decoding import ModelT
from asr.text.scoring_rule import ScoringRule
from asr.text.transducer_lang import Lang
from asr.text.units import PRETRAINED, UNKNOWN


class TokenFamily(Family[Lang, ModelT]):
    """A family whose lang is the tokenizer that the `units` section describes."""

    @property
    def learns_phones(self) -> bool:
        """Whether a second head learns phones, so that the lang also holds the corpus's lexicon."""
        return False

    @abstractmethod
    def frames_per_label(self) -> int | None:
        """Return the feature frames that each token needs, or None if a frame can emit several tokens."""

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings()
        if self.settings.units.kind != "sentencepiece":
            idle |= dict.fromkeys(("units.pieces", "units.algorithm"), "without units=sentencepiece")
        if not getattr(self.settings.loss, "consistency_weight", 0):
            idle["loss.consistency_ramp"] = "without loss.consistency_weight"
        return idle

    def training_data(self, corpus: PreparedCorpus) -> dict[str, str]:
        return transducer_lang.training_data(corpus, self.learns_phones)

    def make_lang(self, corpus: PreparedCorpus, source: SourceRun | None) -> Lang:
        return transducer_lang.make_lang(self.settings, corpus, source, self.learns_phones)

    def cached_lang(self, corpus: PreparedCorpus, source: SourceRun | None) -> Lang:
        return transducer_lang.cached_lang(self.settings, corpus, source, self.learns_phones)

    def read_lang(self, folder: Path) -> Lang:
        verify_checksums(folder)
        return Lang.load(folder, self.settings.units.kind, self.learns_phones)

    def write_lang(self, lang: Lang, folder: Path) -> None:
        lang.save(folder)
        write_checksums(folder, Lang.FILES)

    def spelling(self, lang: Lang) -> Spelling:
        @cache
        def labels(word: str) -> tuple[int, bool]:
            tokens = lang.units.encode(word)
            return len(tokens), UNKNOWN not in tokens

        return Spelling(lang.units.kind, lang.units.symbols, str.split, labels, self.frames_per_label())

    def scoring_rule(self, normalise: Callable[[str], str], normalisation: Mapping[str, str]) -> ScoringRule:
        return ScoringRule.of(normalise, normalisation) if self.settings.units.kind == PRETRAINED else ScoringRule()

    def automatic_settings(
        self, profile: Profile, normalise: Callable[[str], str], source: SourceRun | None
    ) -> dict[str, object]:
        units = transducer_lang.choose_units(self.settings, profile, normalise, source)
        return {f"units.{key}": value for key, value in asdict(units).items()}
