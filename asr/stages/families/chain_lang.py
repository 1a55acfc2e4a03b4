"""Stage 3 of a chain model. The decoding graph has a cache entry of its own, so another word LM needs no training."""

import math
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from asr.data.corpus import Corpus
from asr.errors import UserError, some, suggestion
from asr.features.fbank import FRAME_SHIFT
from asr.files import read_lines, write_text
from asr.graphs import hclg
from asr.graphs.chain_lang import ChainLang
from asr.graphs.pronouncer import NOISE, Pronouncer
from asr.graphs.tree import UNSEEN
from asr.models.chain import SUBSAMPLING
from asr.progress import bar, note, warn
from asr.scoring import read_transcripts
from asr.stages import prepare
from asr.stages.cache import Entry, content_digests
from asr.stages.context import Context
from asr.text import kneser_ney
from asr.text.lexicon import Lexicon
from asr.text.ngrams import UNKNOWN_WORD, NgramModel

VERSION = 1
_NO_FILE = ("auto", "letters", "words")


def _file(key: str, name: str) -> Path:
    if not (path := Path(name).expanduser()).is_file():
        hint = suggestion(name, _NO_FILE) if key == "lang.lexicon" else ""
        raise UserError(f"{key}: {path} is not a file.{hint or ' Check the path.'}")
    return path.resolve()


def _digest(context: Context, key: str, name: str) -> str:
    path = _file(key, name)
    return content_digests(context.cache_dir, path, [path])[str(path)]


def _texts(context: Context) -> list[str]:
    return [utterance.text for utterance in prepare.utterances(context, "train")]


def _listing(path: Path, counts: Counter[str]) -> str:
    """Write the words and their counts; returns the first few for a message."""
    write_text(path, "".join(f"{word} {count}\n" for word, count in counts.most_common()))
    return f"{some([f'{word} ({count}×)' if count else word for word, count in counts.most_common()])}; see {path.name}"


def _report(entry: Entry) -> None:
    result = entry.result()
    note(result["summary"])
    for message in result["warnings"]:
        warn(f"{message} in {entry.folder}")


def training_data(context: Context) -> dict[str, str]:
    contents, source = prepare.contents(context), context.settings.lang.lexicon
    known = {"auto": contents["lexicon"], "letters": "letters", "words": "words"}
    return {"train": contents["train"], "lexicon": known.get(source) or _digest(context, "lang.lexicon", source)}


def lang_entry(context: Context) -> Entry:
    inputs = {"version": VERSION, "chain": asdict(context.settings.lang) | training_data(context)}
    inputs |= context.settings.corpus.normalisation()
    return Entry(context.cache_dir, "lang", inputs)


def make_lang(context: Context) -> None:
    entry = lang_entry(context)
    entry.fill(partial(_build_lang, context))
    _report(entry)


def _pronouncer(context: Context, texts: list[str]) -> Pronouncer:
    settings, own = context.settings.lang, prepare.entry(context).folder / "lexicon.txt"
    if settings.lexicon == "letters" or (settings.lexicon == "auto" and not own.exists()):
        return Pronouncer.of_letters(texts, settings.split_words)
    if settings.lexicon == "words":
        seconds = prepare.utterances(context, "train").durations
        return Pronouncer.of_words(texts, [math.ceil(round(each / FRAME_SHIFT) / SUBSAMPLING) for each in seconds])
    path = own if settings.lexicon == "auto" else _file("lang.lexicon", settings.lexicon)
    return Pronouncer.of_lexicon(_normalised(Lexicon.read(path), context.settings.corpus), settings.split_words)


def _normalised(lexicon: Lexicon, corpus: Corpus) -> Lexicon:
    """Its words as the corpus would spell them."""
    merged: dict[str, list[list[str]]] = {}
    for word, variants in lexicon.pronunciations.items():
        spelt = corpus.normalise(word).split()
        merged.setdefault(spelt[0] if len(spelt) == 1 else word, []).extend(variants)
    return Lexicon(merged)


def _build_lang(context: Context, folder: Path) -> dict[str, Any]:
    texts, warnings = _texts(context), []
    with bar("lang", 2, "step") as progress:
        pronouncer = _pronouncer(context, texts)
        sentences = list(map(pronouncer.split, texts))
        counts = Counter(word for sentence in sentences for word in sentence)
        if missing := Counter({word: count for word, count in counts.items() if not pronouncer.variants(word)}):
            share = f"{missing.total()} of the {counts.total()} training words have no pronunciation"
            listing = _listing(folder / "missing_words.txt", missing)
            if 2 * missing.total() > counts.total():
                raise UserError(
                    f"{share}: {listing} in {folder}. Match the lexicon's case and spelling to the transcripts, "
                    "or set lang.lexicon=letters, or for text without spaces lang.split_words=true."
                )
            warnings.append(f"{share}, and are trained as noise: {listing}")
        progress.update()
        lang = ChainLang.fit(pronouncer, sentences, context.settings.lang)
        lang.save(folder)
        progress.update()
    if lang.pdfs > (most := context.settings.lang.max_pdfs):
        warnings.append(
            f"there are {lang.pdfs} pdfs, not lang.max_pdfs={most}, since each phone needs two. Name a lexicon with "
            "fewer phones in lang.lexicon; see phones.txt"
        )
    phones, graph = int((lang.tree[0, NOISE + 1 :] != UNSEEN).sum()), lang.denominator
    kind = "letters" if pronouncer.spells and context.settings.lang.lexicon != "words" else "phones"
    summary = (
        f"{len(pronouncer.words)} words in {phones} {kind}, {lang.pdfs} pdfs; "
        f"the denominator has {graph.states} states and {len(graph.pdf)} arcs"
    )
    return {"summary": summary, "warnings": warnings}


def graph_entry(context: Context, lang: ChainLang) -> Entry:
    lm, settings = context.settings.lm, context.settings.lang
    if lm.arpa:
        source: dict[str, Any] = {"arpa": _digest(context, "lm.arpa", lm.arpa)}
    else:
        text = _digest(context, "lm.text", lm.text) if lm.text else prepare.contents(context)["train"]
        source = {"text": text, "order": lm.order} | context.settings.corpus.normalisation()
    pauses = [settings.silence_at_edges, settings.silence_between]
    return Entry(context.cache_dir, "graph", {"version": VERSION, "lang": lang.fingerprint, "pauses": pauses} | source)


def make_graph(context: Context, lang: ChainLang) -> None:
    entry = graph_entry(context, lang)
    entry.fill(partial(_build_graph, context, lang))
    _report(entry)
    known = set(hclg.DecodingGraph.load(entry.folder).words)
    words = [word for each in prepare.utterances(context, "dev") for word in lang.pronouncer.split(each.text)]
    if unknown := sum(word not in known for word in words):
        note(f"{unknown} of {len(words)} words of dev are not in the graph, and will count as errors")


def _outside_texts(name: str, pronouncer: Pronouncer, corpus: Corpus) -> list[str]:
    path = _file("lm.text", name)
    ids = [corpus.normalise(line.split()[0]) for _, line in read_lines(path)]
    if 2 * sum(each in pronouncer.words and not each.isdigit() for each in ids) > len(ids):
        raise UserError(f"lm.text: the lines of {name} start with words. Put an id before each sentence, as `nl` does.")
    return [corpus.normalise(" ".join(words)) for words in read_transcripts(path).values()]


def _word_model(context: Context, lang: ChainLang) -> tuple[NgramModel, Counter[str]]:
    """The n-gram, and the words that it has to do without."""
    lm, pronouncer = context.settings.lm, lang.pronouncer
    if lm.arpa:
        model = NgramModel.read(_file("lm.arpa", lm.arpa))
        counts = Counter(word for text in _texts(context) for word in pronouncer.split(text))
        return model, Counter({word: counts[word] for word in model.words if not hclg.sayable(lang, word)})
    texts = _outside_texts(lm.text, pronouncer, context.settings.corpus) if lm.text else _texts(context)
    sentences = list(map(pronouncer.split, texts))
    counts = Counter(word for sentence in sentences for word in sentence)
    if not counts:
        raise UserError(f"lm.text: {lm.text} has no words. Each line is an id, then a sentence.")
    vocabulary = {word: word for word in (*pronouncer.words, *counts) if hclg.sayable(lang, word)}
    known = ([vocabulary.get(word, UNKNOWN_WORD) for word in sentence] for sentence in sentences)
    lost = Counter({word: counts[word] for word in (*pronouncer.words, *counts) if word not in vocabulary})
    if lm.text and 2 * lost.total() > counts.total():
        raise UserError(
            f"lm.text: {lost.total()} of the {counts.total()} words of {lm.text} have no pronunciation, such as "
            f"{some([word for word, _ in lost.most_common(3)])}. Match its case and spelling to the transcripts."
        )
    return kneser_ney.estimate(known, lm.order, vocabulary), lost


def _build_graph(context: Context, lang: ChainLang, folder: Path) -> dict[str, Any]:
    with bar("decoding graph", 2, "step") as progress:
        model, lost = _word_model(context, lang)
        progress.update()
        hclg.build(lang, context.settings.lang, model, folder)
        progress.update()
    lost = Counter({word: count for word, count in lost.items() if word.lower() != UNKNOWN_WORD})
    graph, warnings = hclg.DecodingGraph.load(folder), []
    if lost:
        warnings.append(
            f"{len(lost)} words cannot be recognised, having no pronunciation in phones of the training text: "
            + _listing(folder / "unusable_words.txt", lost)
        )
    sizes = f"{len(graph.words) - 4} words, {len(graph.states)} states and {len(graph.arcs)} arcs"
    return {"summary": f"the decoding graph, from a {len(model.orders)}-gram, has {sizes}", "warnings": warnings}
