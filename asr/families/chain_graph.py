"""Makes and finds the decoding graph of a run, and the n-gram that its lattices are rescored with.

The graph has a cache entry of its own, so that another word language model needs no new training.
"""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from asr.errors import UserError, some
from asr.families import word_lm
from asr.families.base import PreparedCorpus
from asr.families.chain_lang import list_words, report
from asr.families.word_lm import CachedLm, Splitter, lm_file
from asr.files import read_lines
from asr.graphs import hclg
from asr.graphs.graph_lang import GraphLang
from asr.graphs.hclg import DecodingGraph
from asr.integrity import stamps_of
from asr.progress import bar, note
from asr.runs.cache import Entry, content_digest, fingerprint
from asr.scoring import read_transcripts
from asr.settings import ModelSettings
from asr.text import kneser_ney
from asr.text.arpa import promised_sizes, read_arpa
from asr.text.ngrams import MOST_NGRAMS, UNKNOWN_WORD, NgramModel
from asr.text.pruning import prune

VERSION = 1
STAGE = "graph"
_SYMBOLS_THAT_ARE_NO_WORDS = 4  # in the graph's words.txt


class _WordModel(NamedTuple):
    """The graph's n-gram, the counts of the words that lack a pronunciation, and notes on other words left out."""

    model: NgramModel
    lost: Counter[str]
    notes: tuple[str, ...] = ()


class CachedGraph:
    """The graph that the section `lm` asks for. Making this object reads and writes nothing.

    Args:
        settings: The run's settings.
        corpus: The prepared corpus.
        lang: How the model's outputs spell the graph's words.
        order: The order of an n-gram that is estimated from transcripts, in place of `lm.order`.
    """

    def __init__(
        self, settings: ModelSettings, corpus: PreparedCorpus, lang: GraphLang, order: int | None = None
    ) -> None:
        self._order = order or settings.lm.order
        self._settings = settings
        self._lm = settings.lm
        self._corpus = corpus
        self._lang = lang

    @cached_property
    def entry(self) -> Entry:
        inputs = {"version": VERSION, **self._lang.cache_inputs(), **self._source_inputs()}
        if self._pruned_size is not None:
            inputs["pruned"] = self._pruned_size
        return Entry(self._settings.cache_path, STAGE, inputs)

    def make(self) -> None:
        """Fill the graph's cache entry if need be, and report on it."""
        sources = stamps_of(lm_file(self._settings, name) for name in ("arpa", "text") if getattr(self._lm, name))
        if self._lm.corpus:
            self._whole.report()
        self.entry.fill(self._build, sources=sources, adopt=DecodingGraph.load)
        report(self.entry)
        known = set(DecodingGraph.load(self.entry.folder).words)
        words = [word for utterance in self._corpus.dev for word in self._lang.split(utterance.text)]
        unknown = [word for word in words if word not in known]
        if unknown:
            note(f"{len(unknown)} of {len(words)} words of dev are not in the graph, and will count as errors")

    def folder(self) -> Path:
        """Return the graph's folder in the cache. It is built if need be, as `lm` may change after the lang stage."""
        if not self.entry.is_filled():
            self.make()
        return self.entry.folder

    def rescoring_lm(self) -> CachedLm | None:
        """Return the n-gram that lattices are rescored with: that of `lm.rescore_arpa`, or the graph's unpruned one."""
        if self._lm.rescore_arpa:
            return word_lm.of_arpa(self._settings, lm_file(self._settings, "rescore_arpa"))
        if self._pruned_size is not None and sum(self._whole.sizes()[1:]) > self._pruned_size:
            return self._whole
        return None

    @cached_property
    def _pruned_size(self) -> int | None:
        """The most n-grams that the graph may have beyond its words. It is known without estimating the model."""
        if self._lm.arpa:
            return self._lm.pruned_size(sum(promised_sizes(lm_file(self._settings, "arpa"))[1:]))
        return self._lm.pruned_size(MOST_NGRAMS) if self._lm.corpus else self._lm.graph_ngrams

    def _source_inputs(self) -> dict[str, Any]:
        lm = self._lm
        cache_dir = self._settings.cache_path
        if lm.corpus:
            return {"lm": self._whole.entry.key, "min_count": lm.min_count}
        if lm.arpa:
            return {"arpa": content_digest(cache_dir, lm_file(self._settings, "arpa"))}
        text = self._corpus.fingerprints["train"]
        if lm.text:
            text = content_digest(cache_dir, lm_file(self._settings, "text"))
        return {"text": text, "order": self._order, **self._corpus.normalisation}

    @cached_property
    def _whole(self) -> CachedLm:
        if self._lm.arpa:
            return word_lm.of_arpa(self._settings, lm_file(self._settings, "arpa"))
        if not self._lm.corpus:
            inputs = self._lang.cache_inputs() | self._source_inputs()
            return word_lm.computed(self._settings, inputs, "the transcripts", lambda: self._model_of_transcripts()[0])
        splitter = None
        if self._lang.splits_words:
            splitter = Splitter(self._lang.split, fingerprint(sorted(self._lang.lexicon_words())))
        return word_lm.of_corpus(self._settings, self._corpus, splitter)

    def _build(self, folder: Path) -> dict[str, Any]:
        model, lost, notes = self._word_model()
        with bar("decoding graph", 1, "step") as progress:
            hclg.build(self._lang, model, folder)
            progress.update()
        lost = Counter({word: count for word, count in lost.items() if word.lower() != UNKNOWN_WORD})
        warnings = []
        if lost:
            warnings.append(
                f"{len(lost)} words cannot be recognised, {self._lang.why_unusable}: "
                + list_words(folder / "unusable_words.txt", lost)
            )
        graph = DecodingGraph.load(folder)
        words = len(graph.words) - _SYMBOLS_THAT_ARE_NO_WORDS
        sizes = f"{words} words, {len(graph.states)} states and {len(graph.arcs)} arcs"
        summary = f"the decoding graph, from a {model.order}-gram, has {sizes}"
        return {"summary": summary, "notes": list(notes), "warnings": warnings}

    def _word_model(self) -> _WordModel:
        if self._lm.corpus:
            return self._model_of_corpus()
        if self._lm.arpa:
            return self._model_of_arpa()
        model, lost = self._model_of_transcripts()
        return _WordModel(model if self._pruned_size is None else prune(model, self._pruned_size), lost)

    def _pruned(self) -> NgramModel:
        size = self._pruned_size
        return (self._whole if size is None else self._whole.pruned(size)).load()

    def _model_of_corpus(self) -> _WordModel:
        model = self._pruned()
        counts = dict(zip(model.vocabulary, self._whole.counts().tolist(), strict=True))
        listed = self._lang.lexicon_words()
        spoken = self._training_counts()
        wanted = [
            word for word in model.words if word in listed or word in spoken or counts[word] >= self._lm.min_count
        ]
        notes = []
        if rare := len(set(model.words) - {*wanted, UNKNOWN_WORD}):
            limit = f"lm.min_count={self._lm.min_count}"
            notes.append(f"the graph leaves out {rare:,} words of lm.corpus, as rarer than {limit}")
        if unwritten := len(set(listed) - counts.keys()):
            notes.append(
                f"the graph leaves out {unwritten:,} words of the lexicon that lm.corpus and the transcripts lack"
            )
        usable = set(hclg.usable_words(self._lang, wanted))
        lost = Counter({word: counts[word] for word in wanted if word not in usable})
        return _WordModel(model.restricted(usable), lost, tuple(notes))

    def _model_of_arpa(self) -> _WordModel:
        if self._pruned_size is None:
            model = read_arpa(lm_file(self._settings, "arpa"), self._lm.max_ngrams)
        else:
            model = self._pruned()
        counts = self._training_counts()
        usable = set(hclg.usable_words(self._lang, model.words))
        return _WordModel(model, Counter({word: counts[word] for word in model.words if word not in usable}))

    def _model_of_transcripts(self) -> tuple[NgramModel, Counter[str]]:
        """Estimate the n-gram of `lm.text` or of the training transcripts, over all the words of the lexicon."""
        lm = self._lm
        texts = self._outside_texts() if lm.text else self._corpus.training_texts()
        sentences = [self._lang.split(text) for text in texts]
        counts = Counter(word for sentence in sentences for word in sentence)
        if not counts:
            raise UserError(f"lm.text: {lm.text} has no words. Each line is an id, then a sentence.")
        wanted = dict.fromkeys((*self._lang.lexicon_words(), *counts))
        vocabulary = {word: word for word in hclg.usable_words(self._lang, wanted)}
        lost = Counter({word: counts[word] for word in wanted if word not in vocabulary})
        if lm.text and lost.total() > counts.total() / 2:
            raise UserError(
                f"lm.text: {lost.total()} of the {counts.total()} words of {lm.text} have no pronunciation, such as "
                f"{some([word for word, _ in lost.most_common(3)])}. Match its case and spelling to the transcripts."
            )
        known = ([vocabulary.get(word, UNKNOWN_WORD) for word in sentence] for sentence in sentences)
        return kneser_ney.estimate(known, self._order, vocabulary), lost

    def _training_counts(self) -> Counter[str]:
        return Counter(word for text in self._corpus.training_texts() for word in self._lang.split(text))

    def _outside_texts(self) -> list[str]:
        """Read the sentences of `lm.text`. A file without ids is refused, as it would lose each line's first word."""
        path = lm_file(self._settings, "text")
        normalise = self._corpus.normalise
        listed = {*self._lang.lexicon_words(), *self._training_counts()}
        ids = [normalise(line.split()[0]) for _, line in read_lines(path)]
        words_as_ids = [each for each in ids if each in listed and not each.isdigit()]
        if len(words_as_ids) > len(ids) / 2:
            raise UserError(
                f"lm.text: the lines of {self._lm.text} start with words. Put an id before each sentence, as `nl` "
                "does, or name plain text in lm.corpus."
            )
        return [normalise(" ".join(words)) for words in read_transcripts(path).values()]
