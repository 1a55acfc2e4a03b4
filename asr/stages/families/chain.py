"""Chain models: trained with LF-MMI, and decoded with a graph."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from asr.criteria.lfmmi import K2LfmmiCriterion, LfmmiCriterion
from asr.data.batch import SpeechDataset
from asr.data.utterance import Utterance
from asr.errors import UserError, some
from asr.files import read_json
from asr.graphs import hclg
from asr.graphs.chain_lang import ChainLang
from asr.graphs.hclg import DecodingGraph
from asr.inference.chain_words import ChainWords
from asr.inference.decoding import check_finite
from asr.inference.graph_decoding import EVEN_WEIGHT, decode_with_graph
from asr.models.chain import ChainModel
from asr.progress import note, warn
from asr.runs.kept import KeptLm
from asr.stages.cache import Entry
from asr.stages.families import chain_lang
from asr.stages.families.base import Checked, Family, Hypotheses
from asr.text.ngrams import UNKNOWN_WORD, NgramModel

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

    def _graph_entry(self, lang: ChainLang) -> Entry:
        """Built here if need be: the word LM is no training setting, so it may have changed since stage 3."""
        entry = chain_lang.graph_entry(self.context, lang)
        if not entry.is_filled():
            chain_lang.make_graph(self.context, lang)
        return entry

    def _graph(self, lang: ChainLang) -> DecodingGraph:
        return DecodingGraph.load(self._graph_entry(lang).folder)

    def keep_lm(self, lang: ChainLang) -> None:
        if (kept := KeptLm(self.context.folder)).key() != chain_lang.graph_entry(self.context, lang).key:
            entry = self._graph_entry(lang)
            kept.keep(entry.key, {name: entry.folder / name for name in DecodingGraph.FILES})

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
            check_finite(outputs)
            for name, each in zip(batch.ids, found, strict=True):
                unfinished += [] if each.complete else [name]
                yield name, Hypotheses(each.words.items())
        if unfinished:
            warn(
                f"for {len(unfinished)} utterance(s) no path within the beam ended a sentence, so the best unfinished "
                f"one stands: {some(unfinished)}. Raise decode.graph_beam or decode.max_active."
            )

    def word_finder(self, lang: ChainLang, model: ChainModel, other_lm: bool) -> ChainWords:
        settings, record = self.context.settings.decode, self.context.folder.path / "decode/dev/done.json"
        decoded = read_json(record) if record.exists() else {}
        graph, key = (self._graph_of_arpa(lang), None) if other_lm else self._kept_graph(decoded.get("graph"))
        chosen = decoded.get("weights") if key and key == decoded.get("graph") else None
        best_weight, best_penalty = chosen or (EVEN_WEIGHT, 0.0)
        weight = min(settings.lm_weights, key=lambda each: abs(each - best_weight))
        penalty = min(settings.penalties, key=lambda each: abs(each - best_penalty))
        if not chosen:
            note(f"dev has chosen no weights for this graph: using the LM weight {weight} and the penalty {penalty}")
        return ChainWords(model, lang, graph, settings, weight, penalty)

    def _kept_graph(self, decoded_with: str | None) -> tuple[DecodingGraph, str]:
        kept = KeptLm(self.context.folder)
        if key := kept.key():
            return DecodingGraph.load(kept.folder), key
        lack = f"{self.context.folder.path} holds no whole decoding graph"
        cure = "Repeat the run's `asr run` command with --stage decode, which adds it"
        cached = self.context.cache_dir / "graph" / str(decoded_with)
        if not decoded_with or not all((cached / name).exists() for name in ("done.json", *DecodingGraph.FILES)):
            raise UserError(f"{lack}, nor does its cache. {cure}, or give its cache_dir=DIR, or any lm.arpa=FILE.")
        warn(f"{lack}, so that of {cached} is used. {cure}.")
        return DecodingGraph.load(cached), decoded_with

    def _graph_of_arpa(self, lang: ChainLang) -> DecodingGraph:
        if not (path := self.context.settings.lm.arpa_file()):
            raise UserError("lm.arpa=null: a chain model needs a language model. Leave it out to use the run's own.")
        model = NgramModel.read(path)
        lost = [word for word in model.words if word.lower() != UNKNOWN_WORD and not hclg.sayable(lang, word)]
        with tempfile.TemporaryDirectory() as folder:
            hclg.build(lang, self.context.settings.lang, model, Path(folder))
            graph = DecodingGraph.load(Path(folder))
            graph = replace(graph, states=graph.states.copy(), arcs=graph.arcs.copy())
        if lost:
            warn(f"{len(lost)} words of {path} cannot be recognised, having no pronunciation: {some(lost)}")
        return graph
