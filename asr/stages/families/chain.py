"""Chain models: trained with LF-MMI, and decoded with a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from asr.criteria.lfmmi import K2LfmmiCriterion, LfmmiCriterion
from asr.data.batch import SpeechDataset
from asr.data.manifests import Utterance
from asr.errors import UserError, some
from asr.graphs.decoding import DecodingGraph
from asr.graphs.lang import ChainLang
from asr.inference.graph_decoding import EVEN_WEIGHT, decode_with_graph
from asr.models.chain import ChainModel
from asr.progress import warn
from asr.stages.cache import Entry
from asr.stages.families import chain_lang
from asr.stages.families.base import Checked, Family, Hypotheses

_QUICK_MAX_ACTIVE = 1000  # in validation, where an untrained model would keep every state alive


def _no_tokens(text: str) -> list[int]:
    return []


class ChainFamily(Family):
    def training_data(self) -> dict[str, str]:
        return chain_lang.training_data(self.context)

    def lang_entry(self) -> Entry:
        return chain_lang.lang_entry(self.context)

    def read_lang(self, folder: Path) -> ChainLang:
        return ChainLang.load(folder)

    def make_lang(self) -> None:
        chain_lang.make_lang(self.context)
        chain_lang.make_graph(self.context, self.cached_lang())

    def decoding_data(self, lang: ChainLang) -> dict[str, str]:
        return {"graph": chain_lang.graph_entry(self.context, lang).key}

    def model(self, lang: ChainLang) -> ChainModel:
        settings = self.context.settings
        return settings.model.build(
            settings.features.num_mel_bins, lang.pdfs, lang.pdfs * settings.loss.has_second_head
        )

    def criterion(self, lang: ChainLang) -> LfmmiCriterion:
        settings = self.context.settings
        return (K2LfmmiCriterion if settings.backend == "k2" else LfmmiCriterion)(settings.loss, lang.denominator)

    def dataset(
        self, lang: ChainLang, utterances: Sequence[Utterance], read: Callable[[int], Tensor], training: bool
    ) -> SpeechDataset:
        return SpeechDataset(utterances, read, _no_tokens, None, lang.numerators)

    def _graph(self, lang: ChainLang) -> DecodingGraph:
        """Built here if need be: the word LM is no training setting, so it may have changed since stage 3."""
        entry = chain_lang.graph_entry(self.context, lang)
        if not entry.is_filled():
            chain_lang.make_graph(self.context, lang)
        return DecodingGraph.load(entry.folder)

    def validator(self, lang: ChainLang, dataset: SpeechDataset) -> Callable[[ChainModel], Iterator[Checked]]:
        settings, graph = self.context.settings, self._graph(lang)
        quick = replace(
            settings.decode, max_active=min(settings.decode.max_active, _QUICK_MAX_ACTIVE), lattice_beam=0.0,
            lm_weights=(EVEN_WEIGHT,), penalties=(0.0,),
        )  # fmt: skip
        criterion = LfmmiCriterion(settings.loss, lang.denominator)

        def validate(model: ChainModel) -> Iterator[Checked]:
            for batch, outputs, frames, found in decode_with_graph(model, dataset, graph, quick, self.context.device):
                losses, fits, _ = criterion.mmi_losses(outputs, frames, batch.numerators)
                words = {name: each.words[EVEN_WEIGHT, 0.0] for name, each in zip(batch.ids, found, strict=True)}
                yield Checked.of(words, losses, frames, fits)

        return validate

    def decode(self, lang: ChainLang, model: ChainModel, dataset: SpeechDataset) -> Iterator[tuple[str, Hypotheses]]:
        settings, unfinished = self.context.settings.decode, []
        graph = self._graph(lang)
        for batch, outputs, _, found in decode_with_graph(model, dataset, graph, settings, self.context.device):
            if not outputs.isfinite().all():
                raise UserError("the model's outputs are not finite: training diverged. Train with a lower optim.lr.")
            for name, each in zip(batch.ids, found, strict=True):
                unfinished += [] if each.complete else [name]
                yield name, Hypotheses(each.words.items())
        if unfinished:
            warn(
                f"for {len(unfinished)} utterance(s) no path within the beam ended a sentence, so the best unfinished "
                f"one stands: {some(unfinished)}. Raise decode.graph_beam or decode.max_active."
            )
