"""Makes and finds a chain model's decoding graph.

The graph has a cache entry of its own, so that another word language model needs no new training.
"""

import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from asr.errors import UserError, some
from asr.families.base import PreparedCorpus
from asr.families.chain_lang import input_file, list_words, report
from asr.files import read_lines
from asr.graphs import hclg
from asr.graphs.chain_lang import ChainLang
from asr.graphs.hclg import DecodingGraph
from asr.graphs.pronouncer import Pronouncer
from asr.integrity import DamagedFile, stamps_of
from asr.progress import bar, note, warn
from asr.runs import RunFolder
from asr.runs.cache import Entry, content_digest, find_entry
from asr.runs.kept import KeptLm
from asr.scoring import read_transcripts
from asr.settings import ModelSettings
from asr.text import kneser_ney
from asr.text.ngrams import UNKNOWN_WORD, NgramModel

VERSION = 1
_STAGE = "graph"
_SYMBOLS_THAT_ARE_NO_WORDS = 4  # in the graph's words.txt


def graph_entry(settings: ModelSettings, corpus: PreparedCorpus, lang: ChainLang) -> Entry:
    lm = settings.lm
    pauses = [settings.lang.silence_at_edges, settings.lang.silence_between]
    inputs: dict[str, Any] = {"version": VERSION, "lang": lang.fingerprint, "pauses": pauses}
    if lm.arpa:
        inputs["arpa"] = content_digest(settings.cache_path, input_file("lm.arpa", lm.arpa))
    else:
        text = corpus.fingerprints["train"]
        if lm.text:
            text = content_digest(settings.cache_path, input_file("lm.text", lm.text))
        inputs |= {"text": text, "order": lm.order, **corpus.normalisation}
    return Entry(settings.cache_path, _STAGE, inputs)


def make_graph(settings: ModelSettings, corpus: PreparedCorpus, lang: ChainLang) -> None:
    """Fill the graph's cache entry if need be, and report on it."""
    named_files = {"lm.arpa": settings.lm.arpa, "lm.text": settings.lm.text}
    sources = stamps_of(input_file(key, name) for key, name in named_files.items() if name)
    entry = graph_entry(settings, corpus, lang)
    entry.fill(partial(_build, settings, corpus, lang), sources=sources, adopt=DecodingGraph.load)
    report(entry)
    known = set(DecodingGraph.load(entry.folder).words)
    words = [word for utterance in corpus.dev for word in lang.pronouncer.split(utterance.text)]
    unknown = [word for word in words if word not in known]
    if unknown:
        note(f"{len(unknown)} of {len(words)} words of dev are not in the graph, and will count as errors")


def graph_folder(settings: ModelSettings, corpus: PreparedCorpus, lang: ChainLang) -> Path:
    """Return the graph's folder in the cache. It is built if need be, since `lm` may change after the lang stage."""
    entry = graph_entry(settings, corpus, lang)
    if not entry.is_filled():
        make_graph(settings, corpus, lang)
    return entry.folder


def keep_graph(settings: ModelSettings, corpus: PreparedCorpus, lang: ChainLang, folder: RunFolder) -> None:
    """Copy the graph into the run's folder, unless a whole copy is there."""
    kept = KeptLm(folder)
    key = graph_entry(settings, corpus, lang).key
    if kept.key() == key:
        with suppress(DamagedFile):  # an older copy has no checksums, so only loading it can show damage
            DecodingGraph.load(kept.folder)
            return
    cached = graph_folder(settings, corpus, lang)
    kept.discard()
    kept.keep(key, {name: cached / name for name in DecodingGraph.FILES})


def kept_graph(settings: ModelSettings, folder: RunFolder, key_on_dev: str | None) -> tuple[DecodingGraph, str]:
    """Return the graph that a run's folder keeps, and its key. Without one, dev's graph is sought in the cache."""
    kept = KeptLm(folder)
    key = kept.key()
    if key:
        return DecodingGraph.load(kept.folder), key
    fault = f"{kept.folder} holds no whole decoding graph ({' and '.join(DecodingGraph.FILES)})"
    cure = "Repeat the run's `asr run` command with --stage decode, which adds it"
    cached = find_entry(settings.cache_path, _STAGE, key_on_dev) if key_on_dev else None
    if not key_on_dev or not cached:
        raise UserError(f"{fault}, nor does the cache. {cure}, or give its cache_dir=DIR, or any lm.arpa=FILE.")
    warn(f"{fault}, so that of {cached} is used. {cure}.")
    return DecodingGraph.load(cached), key_on_dev


def graph_of_arpa(settings: ModelSettings, lang: ChainLang) -> DecodingGraph:
    """Build the graph of `lm.arpa` in memory, without the corpus or the cache."""
    path = settings.lm.arpa_file()
    if path is None:
        raise UserError("lm.arpa=null: a chain model needs a language model. Leave it out to use the run's own.")
    model = NgramModel.read(path, settings.lm.max_ngrams)
    with tempfile.TemporaryDirectory() as folder:
        hclg.build(lang, settings.lang, model, Path(folder))
        mapped = DecodingGraph.load(Path(folder))
        graph = replace(mapped, states=mapped.states.copy(), arcs=mapped.arcs.copy())
    lost = [word for word in model.words if word.lower() != UNKNOWN_WORD and not hclg.usable_pronunciations(lang, word)]
    if lost:
        warn(f"{len(lost)} words of {path} cannot be recognised, having no pronunciation: {some(lost)}")
    return graph


def _build(settings: ModelSettings, corpus: PreparedCorpus, lang: ChainLang, folder: Path) -> dict[str, Any]:
    with bar("decoding graph", 2, "step") as progress:
        model, lost = _word_model(settings, corpus, lang)
        progress.update()
        hclg.build(lang, settings.lang, model, folder)
        progress.update()
    lost = Counter({word: count for word, count in lost.items() if word.lower() != UNKNOWN_WORD})
    warnings = []
    if lost:
        warnings.append(
            f"{len(lost)} words cannot be recognised, having no pronunciation in phones of the training text: "
            + list_words(folder / "unusable_words.txt", lost)
        )
    graph = DecodingGraph.load(folder)
    words = len(graph.words) - _SYMBOLS_THAT_ARE_NO_WORDS
    sizes = f"{words} words, {len(graph.states)} states and {len(graph.arcs)} arcs"
    return {"summary": f"the decoding graph, from a {len(model.orders)}-gram, has {sizes}", "warnings": warnings}


def _word_model(settings: ModelSettings, corpus: PreparedCorpus, lang: ChainLang) -> tuple[NgramModel, Counter[str]]:
    """Return the word n-gram, and the counts of the words that the graph must leave out for lack of a pronunciation."""
    lm = settings.lm
    pronouncer = lang.pronouncer
    texts = _outside_texts(lm.text, pronouncer, corpus) if lm.text else corpus.training_texts()
    sentences = [pronouncer.split(text) for text in texts]
    counts = Counter(word for sentence in sentences for word in sentence)
    if lm.arpa:
        model = NgramModel.read(input_file("lm.arpa", lm.arpa), lm.max_ngrams)
        unusable = {word: counts[word] for word in model.words if not hclg.usable_pronunciations(lang, word)}
        return model, Counter(unusable)
    if not counts:
        raise UserError(f"lm.text: {lm.text} has no words. Each line is an id, then a sentence.")
    vocabulary = {word: word for word in (*pronouncer.words, *counts) if hclg.usable_pronunciations(lang, word)}
    lost = Counter({word: counts[word] for word in (*pronouncer.words, *counts) if word not in vocabulary})
    if lm.text and lost.total() > counts.total() / 2:
        raise UserError(
            f"lm.text: {lost.total()} of the {counts.total()} words of {lm.text} have no pronunciation, such as "
            f"{some([word for word, _ in lost.most_common(3)])}. Match its case and spelling to the transcripts."
        )
    known = ([vocabulary.get(word, UNKNOWN_WORD) for word in sentence] for sentence in sentences)
    return kneser_ney.estimate(known, lm.order, vocabulary), lost


def _outside_texts(name: str, pronouncer: Pronouncer, corpus: PreparedCorpus) -> list[str]:
    """Read the sentences of `lm.text`. A file without ids is refused, since it would lose each line's first word."""
    path = input_file("lm.text", name)
    ids = [corpus.normalise(line.split()[0]) for _, line in read_lines(path)]
    words_as_ids = [each for each in ids if each in pronouncer.words and not each.isdigit()]
    if len(words_as_ids) > len(ids) / 2:
        raise UserError(f"lm.text: the lines of {name} start with words. Put an id before each sentence, as `nl` does.")
    return [corpus.normalise(" ".join(words)) for words in read_transcripts(path).values()]
