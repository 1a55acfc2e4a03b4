"""Makes a chain model's lang in the cache: its pronunciations, its tree of pdfs and its denominator graph."""

import json
import math
from collections import Counter
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from asr.errors import UserError, some, suggestion
from asr.families.base import PreparedCorpus
from asr.files import check_format, each_line, write_text
from asr.graphs.chain_lang import ChainLang
from asr.graphs.guessing import FEWEST_WORDS, with_guessing
from asr.graphs.pronouncer import NOISE, Pronouncer
from asr.graphs.tree import UNSEEN
from asr.integrity import stamps_of
from asr.progress import bar, note, warn
from asr.runs.cache import Entry, content_digest
from asr.runs.migrations import current_format, upgrade
from asr.runs.named_files import is_address, named_file
from asr.settings import ModelSettings
from asr.text.lexicon import Lexicon
from asr.text.respelling import respell
from asr.text.tags import cut_at_tags

VERSION = 1
_BUILT_IN_LEXICONS = ("auto", "letters", "words")
_GUESSED_WORDS = "guessed_words.txt"
_USUAL_FRAMES = [0.01, 3]  # Kaldi's frame shift and subsampling, which the cache key leaves out


def _lexicon_file(settings: ModelSettings) -> Path:
    """Return the file that `lang.lexicon` names by its path or its address. Raises `UserError` if there is none."""
    name = settings.lang.lexicon
    path = Path(name).expanduser()
    if not is_address(name) and not path.is_file() and (hint := suggestion(name, _BUILT_IN_LEXICONS)):
        raise UserError(f"lang.lexicon: {path} is not a file.{hint}")
    return named_file(settings.cache_path, "lang.lexicon", name)


def list_words(path: Path, counts: Counter[str]) -> str:
    """Write words and their counts to a file. Return the first few of them and the file's name, for a message."""
    write_text(path, "".join(f"{word} {count}\n" for word, count in counts.most_common()))
    visible = {word: word if word.split() == [word] else repr(word) for word in counts}  # an ARPA word may be a space
    shown = some([f"{visible[word]} ({count}×)" if count else visible[word] for word, count in counts.most_common()])
    return f"{shown}; see {path.name}"


def report(entry: Entry) -> None:
    """Print the summary, notes and warnings that were stored when a cache entry was filled."""
    result = entry.result()
    note(result["summary"])
    for message in result.get("notes", ()):
        note(message)
    for message in result["warnings"]:
        warn(f"{message} in {entry.folder}")


def kind_of_phones(settings: ModelSettings, pronouncer: Pronouncer) -> str:
    """Return the word by which messages call the model's phones."""
    return "letters" if pronouncer.spells and settings.lang.lexicon != "words" else "phones"


def training_data(settings: ModelSettings, corpus: PreparedCorpus) -> dict[str, str]:
    """Return the fingerprints of the data that the lang is made from."""
    lexicon = settings.lang.lexicon
    if lexicon == "auto":
        lexicon = corpus.fingerprints["lexicon"]
    elif lexicon not in _BUILT_IN_LEXICONS:
        lexicon = content_digest(settings.cache_path, _lexicon_file(settings))
    return {"train": corpus.fingerprints["train"], "lexicon": lexicon}


def lang_entry(settings: ModelSettings, corpus: PreparedCorpus) -> Entry:
    keys = asdict(settings.lang)
    # These keys are left out where they do nothing, so that entries from before them are still found.
    to_guess_from = _lexicon_to_guess_from(settings, corpus)
    if to_guess_from is None or _has_too_few_lines(to_guess_from):
        del keys["g2p"]
    if not settings.lang.drop_stress:
        del keys["drop_stress"]
    inputs = {"version": VERSION, "chain": keys | training_data(settings, corpus)}
    frames = [settings.features.frame_shift, settings.model.subsampling]
    if settings.lang.lexicon == "words" and frames != _USUAL_FRAMES:  # only that lexicon depends on the frame rate
        inputs["frames"] = frames
    return Entry(settings.cache_path, "lang", inputs | dict(corpus.normalisation))


def make_lang(settings: ModelSettings, corpus: PreparedCorpus) -> None:
    """Fill the lang's cache entry if need be, and report on it."""
    lexicon = settings.lang.lexicon
    sources = {} if lexicon in _BUILT_IN_LEXICONS else stamps_of([_lexicon_file(settings)])
    entry = lang_entry(settings, corpus)
    entry.fill(partial(_build, settings, corpus), sources=sources, adopt=read_lang)
    report(entry)


def write_lang(lang: ChainLang, folder: Path) -> None:
    """Save a lang with the oldest format that can hold it. A stored lang can then be written again byte for byte."""
    version = 1
    if lang.pronouncer.weights:
        version = 2
    if lang.pronouncer.g2p:
        version = 3
    lang.save(folder, {"format": version})


def read_lang(folder: Path) -> ChainLang:
    """Read a lang of the current format or of an older one."""
    return ChainLang.load(folder, _read_upgraded)


def _read_upgraded(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_bytes())
    check_format(path, record["format"], current_format("chain lang"))
    return upgrade("chain lang", record, path)


def _build(settings: ModelSettings, corpus: PreparedCorpus, folder: Path) -> dict[str, Any]:
    texts = corpus.training_texts()
    with bar("lang", 2, "step") as progress:
        pronouncer, clashing = _pronouncer(settings, corpus, texts)
        sentences = [pronouncer.split(text) for text in texts]
        verdict = ""
        if _lexicon_to_guess_from(settings, corpus) is not None:
            pronouncer, verdict = with_guessing(pronouncer)
        warnings = _check_pronunciations(pronouncer, sentences, verdict, folder)
        progress.update()
        lang = ChainLang.fit(pronouncer, sentences, settings.lang)
        write_lang(lang, folder)
        progress.update()
    if lang.pdfs > settings.lang.max_pdfs:
        warnings.append(
            f"there are {lang.pdfs} pdfs, not lang.max_pdfs={settings.lang.max_pdfs}, since each phone needs two. "
            "Name a lexicon with fewer phones in lang.lexicon; see phones.txt"
        )
    phones = int((lang.tree[0, NOISE + 1 :] != UNSEEN).sum())
    summary = (
        f"{len(pronouncer.words)} words in {phones} {kind_of_phones(settings, pronouncer)}, {lang.pdfs} pdfs; "
        f"the denominator has {lang.denominator.states} states and {len(lang.denominator.pdf)} arcs"
    )
    if pronouncer.weights:
        summary += f"; {len(pronouncer.weights)} words have probabilities from the lexicon"
    if pronouncer.g2p:
        guessed = _list_guesses(pronouncer, sentences, folder).total()
        total = sum(map(len, sentences))
        summary += f"\n{guessed} of the {total} training words have a guessed pronunciation; {verdict}"
        if guessed > total / 2:
            warnings.append(
                "most pronunciations are guesses. Check that the lexicon suits the transcripts' language and spelling; "
                f"see {_GUESSED_WORDS}"
            )
    if clashing:
        listing = list_words(folder / "clashing_words.txt", Counter(dict.fromkeys(clashing, 0)))
        fate = "add their pronunciations to it" if _has_first_rules(corpus) else "are left out"
        warnings.append(f"{len(clashing)} lexicon words differ from another only by punctuation, and {fate}: {listing}")
    return {"summary": summary, "warnings": warnings}


def _pronouncer(settings: ModelSettings, corpus: PreparedCorpus, texts: list[str]) -> tuple[Pronouncer, list[str]]:
    """Return the pronunciations, and the words of the lexicon that normalisation turns into another of its words."""
    choice = settings.lang.lexicon
    if choice == "words":
        feature_frames = [round(seconds / settings.features.frame_shift) for seconds in corpus.train.durations]
        frames = [math.ceil(count / settings.model.subsampling) for count in feature_frames]
        return Pronouncer.of_words(texts, frames), []
    path = _lexicon_in_use(settings, corpus)
    if path is None:
        if not _has_first_rules(corpus):
            # The spaces around a tag do not show that a line has been cut into words.
            texts = [stretch for text in texts for stretch in cut_at_tags(text)]
        return Pronouncer.of_letters(texts, settings.lang.split_words), []
    lexicon, clashing = respell(Lexicon.read(path), corpus.normalise, merge_all=_has_first_rules(corpus))
    if settings.lang.drop_stress:
        lexicon = lexicon.without_stress()
    return Pronouncer.of_lexicon(lexicon, settings.lang.split_words), clashing


def _lexicon_in_use(settings: ModelSettings, corpus: PreparedCorpus) -> Path | None:
    """Return the file that pronunciations come from, or None if words are spelled."""
    choice = settings.lang.lexicon
    if choice == "auto":
        return corpus.lexicon
    return None if choice in _BUILT_IN_LEXICONS else _lexicon_file(settings)


def _lexicon_to_guess_from(settings: ModelSettings, corpus: PreparedCorpus) -> Path | None:
    """Return the lexicon file, if there is one and the words that it lacks are to be guessed."""
    if not settings.lang.g2p or settings.lang.split_words:
        return None
    return _lexicon_in_use(settings, corpus)


def _has_too_few_lines(lexicon: Path) -> bool:
    """Return whether a lexicon is surely too small to guess from, without reading all of a large one."""
    return len(list(islice(each_line(lexicon), FEWEST_WORDS))) < FEWEST_WORDS


def _list_guesses(pronouncer: Pronouncer, sentences: list[list[str]], folder: Path) -> Counter[str]:
    """Count the training words whose pronunciation is guessed, and write them as a lexicon, the most frequent first."""
    outside = (word for sentence in sentences for word in sentence if word not in pronouncer.words)
    counts = Counter(filter(pronouncer.variants, outside))
    guesses = {
        word: [[pronouncer.phones[phone] for phone in variant] for variant in pronouncer.variants(word)]
        for word, _ in counts.most_common()
    }
    Lexicon(guesses).write(folder / _GUESSED_WORDS)
    return counts


def _has_first_rules(corpus: PreparedCorpus) -> bool:
    """Return whether the lang must be made as under `corpus.text_rules=1`, which a run may have begun with."""
    return "text_rules" not in corpus.normalisation


def _check_pronunciations(pronouncer: Pronouncer, sentences: list[list[str]], verdict: str, folder: Path) -> list[str]:
    """Return a warning if some training words have no pronunciation. Raises `UserError` if most have none.

    `verdict` says why the pronouncer does not guess, if that was tried.
    """
    counts = Counter(word for sentence in sentences for word in sentence)
    missing = Counter({word: count for word, count in counts.items() if not pronouncer.variants(word)})
    if not missing:
        return []
    fault = f"{missing.total()} of the {counts.total()} training words have no pronunciation"
    listing = list_words(folder / "missing_words.txt", missing)
    if missing.total() > counts.total() / 2:
        raise UserError(
            f"{fault}: {listing} in {folder}. Match the lexicon's case and spelling to the transcripts, "
            "or set lang.lexicon=letters, or for text without spaces lang.split_words=true."
        )
    warnings = [f"{fault}, and are trained as noise: {listing}"]
    if verdict and not pronouncer.g2p:
        warnings.append(f"{verdict}, so add to the lexicon the words of missing_words.txt")
    return warnings
