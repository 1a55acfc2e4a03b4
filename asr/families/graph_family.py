"""The decoding half of a family that searches a graph: its decoders, and what a run's folder keeps for them."""

import tempfile
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from asr.errors import UserError, some
from asr.families import word_lm
from asr.families.base import Family, LangT, PreparedCorpus
from asr.families.chain_graph import STAGE, CachedGraph
from asr.families.word_lm import lm_file
from asr.graphs import hclg
from asr.graphs.graph_lang import GraphLang
from asr.graphs.hclg import ARPA_FILE, DecodingGraph
from asr.graphs.letter_graph import is_over_letters
from asr.inference.decoding import Decoder, ModelT
from asr.inference.graph_decoder import EVEN_WEIGHT, GraphDecoder
from asr.integrity import DamagedFile
from asr.progress import note, warn
from asr.runs import RunFolder
from asr.runs.cache import find_entry
from asr.runs.kept import KEEPING_CURE, KeptLm
from asr.search import DecodeSettings
from asr.search.rescoring import Rescorer
from asr.text.ngrams import UNKNOWN_WORD, NgramModel
from asr.text.pruning import prune

_VALIDATION_MAX_ACTIVE = 1000  # an untrained model would otherwise keep every state of the graph alive
_KEPT_FILES = (*DecodingGraph.FILES, ARPA_FILE)


class GraphFamily(Family[LangT, ModelT]):
    """A family that decodes with a graph. It adds two methods to those that it must define."""

    even_lm_weight = EVEN_WEIGHT

    @abstractmethod
    def graph_lang(self, lang: LangT) -> GraphLang:
        """Return what the graph takes from the lang."""

    @abstractmethod
    def graph_decoder(self, lang: LangT, graph: DecodingGraph, settings: DecodeSettings) -> GraphDecoder[ModelT]:
        """Return a decoder that searches this graph with these settings."""

    def cached_graph(self, lang: LangT, corpus: PreparedCorpus) -> CachedGraph:
        return CachedGraph(self.settings, corpus, self.graph_lang(lang))

    def idle_lm_settings(self) -> dict[str, str]:
        """Return the language models' keys that have no effect on this run, as `idle_settings` does."""
        lm = self.settings.lm
        idle = {}
        if lm.arpa:
            idle["lm.order"] = "with lm.arpa"
        if not lm.corpus:
            idle["lm.min_count"] = "without lm.corpus"
        if not (lm.arpa or lm.corpus or lm.rescore_arpa) and lm.graph_ngrams is None:
            idle["decode.rescore_beam"] = "unless the graph's model is pruned, or lm.rescore_arpa is set"
        return idle

    def uses_lm(self) -> bool:
        return True

    def decoder(self, lang: LangT, corpus: PreparedCorpus) -> Decoder[ModelT]:
        cached = self.cached_graph(lang, corpus)
        folder = cached.folder()
        decoder = self.graph_decoder(lang, DecodingGraph.load(folder), self.settings.decode)
        whole = cached.rescoring_lm()
        if whole is None:
            return decoder
        return _rescoring(decoder, word_lm.load_arpa(self.settings, folder / ARPA_FILE), whole.load(), whole.name)

    def validation_decoder(self, lang: LangT, corpus: PreparedCorpus) -> Decoder[ModelT]:
        max_active = min(self.settings.decode.max_active, _VALIDATION_MAX_ACTIVE)
        quick = replace(
            self.settings.decode, max_active=max_active, lattice_beam=0.0, lm_weights=(EVEN_WEIGHT,), penalties=(0.0,)
        )
        quick = replace(quick, consensus=False)  # a lattice of one path has nothing to vote on
        quick = replace(quick, copies=1, xent_share=0.0)  # dev/loss is computed from the same outputs
        return self.graph_decoder(lang, DecodingGraph.load(self.cached_graph(lang, corpus).folder()), quick)

    def decoding_data(self, lang: LangT, corpus: PreparedCorpus) -> dict[str, str | None]:
        cached = self.cached_graph(lang, corpus)
        whole = cached.rescoring_lm()
        return {"graph": cached.entry.key, "rescoring": whole.entry.key if whole else None}

    def keep_lm(self, lang: LangT, corpus: PreparedCorpus, folder: RunFolder) -> None:
        cached = self.cached_graph(lang, corpus)
        _keep_graph(cached, KeptLm(folder))
        word_lm.keep(cached.rescoring_lm(), KeptLm.for_rescoring(folder))

    def stored_decoder(self, lang: LangT, folder: RunFolder, other_lm: bool) -> Decoder[ModelT]:
        if other_lm:
            return self._decoder_of_arpa(lang)
        graph_folder, key = self._kept_graph(folder)
        dev = folder.decoded("dev")
        chosen = dev.chosen_weights() if key == dev.read_record().get("graph") else None
        decoder = self.graph_decoder(lang, DecodingGraph.load(graph_folder), self._with_one_pair(chosen))
        kept = KeptLm.for_rescoring(folder)
        if not kept.is_expected() and not (chosen and dev.read_record().get("rescoring")):
            return decoder
        if not kept.key():
            raise UserError(f"{kept.folder} holds no whole copy of the n-gram for rescoring. {KEEPING_CURE}.")
        return _rescoring(decoder, self._kept_graph_lm(folder), word_lm.load_kept(kept), str(kept.folder))

    def with_other_rescoring(self, decoder: Decoder[ModelT], folder: RunFolder) -> Decoder[ModelT]:
        assert isinstance(decoder, GraphDecoder)
        if self.settings.lm.rescore_arpa and is_over_letters(decoder.graph.words):
            raise UserError("lm.rescore_arpa: the run's graph is over letters (lm.letter_order). Use lm.arpa instead.")
        if not self.settings.lm.rescore_arpa:
            chosen = folder.decoded("dev").first_pass().chosen_weights() if decoder.rescorer else None
            return replace(decoder, rescorer=None, settings=self._with_one_pair(chosen) if chosen else decoder.settings)
        path = lm_file(self.settings, "rescore_arpa")
        return _rescoring(decoder, self._kept_graph_lm(folder), word_lm.load_arpa(self.settings, path), str(path))

    def _with_one_pair(self, chosen: tuple[int, float] | None) -> DecodeSettings:
        """Return the settings with only that LM weight and that penalty which are nearest to those that dev chose."""
        settings = self.settings.decode
        best_weight, best_penalty = chosen or (EVEN_WEIGHT, 0.0)
        weight = min(settings.lm_weights, key=lambda each: abs(each - best_weight))
        penalty = min(settings.penalties, key=lambda each: abs(each - best_penalty))
        if not chosen:
            note(f"dev has chosen no weights for this graph: using the LM weight {weight} and the penalty {penalty}")
        return replace(settings, lm_weights=(weight,), penalties=(penalty,))

    def _kept_graph(self, folder: RunFolder) -> tuple[Path, str]:
        """Return the folder of the graph that a run keeps, and its key. Without one, dev's is sought in the cache."""
        kept = KeptLm(folder)
        if key := kept.key():
            return kept.folder, key
        key = folder.decoded("dev").read_record().get("graph")
        fault = f"{kept.folder} holds no whole decoding graph ({' and '.join(DecodingGraph.FILES)})"
        cached = find_entry(self.settings.cache_path, STAGE, key) if key else None
        if not key or not cached:
            cure = f"{KEEPING_CURE}, or give its cache_dir=DIR, or any lm.arpa=FILE"
            raise UserError(f"{fault}, nor does the cache. {cure}.")
        warn(f"{fault}, so that of {cached} is used. {KEEPING_CURE}.")
        return cached, key

    def _kept_graph_lm(self, folder: RunFolder) -> NgramModel:
        """Return the n-gram that the kept graph was built from. The first release kept it only in the cache."""
        kept = KeptLm(folder)
        key = kept.key()
        home: Path | None = kept.folder
        if not key or not kept.holds(ARPA_FILE):
            key = key or folder.decoded("dev").read_record().get("graph")
            home = find_entry(self.settings.cache_path, STAGE, str(key))
        if home is None:
            raise UserError(f"rescoring needs the graph's own n-gram, which {kept.folder} lacks. {KEEPING_CURE}.")
        return word_lm.load_arpa(self.settings, home / ARPA_FILE)

    def _decoder_of_arpa(self, lang: LangT) -> GraphDecoder[ModelT]:
        """Build the graph of `lm.arpa` in memory, without the corpus."""
        lm = self.settings.lm
        if not lm.arpa:
            raise UserError(
                f"lm.arpa=null: {self.description} needs a language model. Leave it out to use the run's own."
            )
        path = lm_file(self.settings, "arpa")
        whole = word_lm.load_arpa(self.settings, path)
        graph_lang = self.graph_lang(lang)
        usable = set(hclg.usable_words(graph_lang, whole.words))
        size = lm.pruned_size(sum(whole.sizes[1:]))
        model = (whole if size is None else prune(whole, size)).restricted(usable)
        with tempfile.TemporaryDirectory() as scratch:
            hclg.build(graph_lang, model, Path(scratch))
            mapped = DecodingGraph.load(Path(scratch))
            graph = replace(mapped, states=mapped.states.copy(), arcs=mapped.arcs.copy())
        lost = [word for word in whole.words if word.lower() != UNKNOWN_WORD and word not in usable]
        if lost:
            warn(f"{len(lost)} words of {path} cannot be recognised, {graph_lang.why_unusable}: {some(lost)}")
        decoder = self.graph_decoder(lang, graph, self._with_one_pair(None))
        if lm.rescore_arpa:
            path = lm_file(self.settings, "rescore_arpa")
            return _rescoring(decoder, model, word_lm.load_arpa(self.settings, path), str(path))
        return decoder if size is None else _rescoring(decoder, model, whole, str(path))


def _rescoring(decoder: GraphDecoder[ModelT], old: NgramModel, new: NgramModel, name: str) -> GraphDecoder[ModelT]:
    """Return the decoder with the n-gram `new` for rescoring. Its graph was built from `old`."""
    rescorer = Rescorer(decoder.graph.words, old, new)
    missing = [word for word in rescorer.missing_words if word.lower() != UNKNOWN_WORD]
    if len(missing) == sum(word.lower() != UNKNOWN_WORD for word in old.words):
        raise UserError(
            f"lm.rescore_arpa: {name} has none of the graph's words, such as {some(missing, 3)}. "
            "Give a word n-gram in the case and spelling of the transcripts."
        )
    if missing:
        warn(f"{name} lacks {len(missing)} of the graph's words, which rescoring makes unlikely: {some(missing)}")
    return replace(decoder, rescorer=rescorer)


def _keep_graph(cached: CachedGraph, kept: KeptLm) -> None:
    """Copy the graph into the run's folder, unless a whole copy is there."""
    if kept.key() == cached.entry.key and (kept.holds(ARPA_FILE) or not cached.entry.is_filled()):
        with suppress(DamagedFile):  # an older copy has no checksums, so only loading it can show damage
            DecodingGraph.load(kept.folder)
            return
    source = cached.folder()
    kept.discard()
    kept.keep(cached.entry.key, {name: source / name for name in _KEPT_FILES})
