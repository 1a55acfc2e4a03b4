"""Makes and finds word n-grams in the cache. They depend on no model, so runs of every family share them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.errors import UserError, some
from asr.families.base import PreparedCorpus
from asr.files import atomic
from asr.integrity import Stamp, stamps_of
from asr.progress import bar, note, warn
from asr.runs.cache import Entry, content_digest
from asr.runs.kept import KeptLm
from asr.runs.named_files import named_file
from asr.settings import ModelSettings
from asr.text.arpa import check_size, read_arpa
from asr.text.kneser_ney import NumberedText, estimate_numbered
from asr.text.ngrams import END, START, UNKNOWN_WORD, NgramModel, sentence_words
from asr.text.pruning import prune
from asr.text.sentences import normaliser_like, read_sentences

VERSION = 1
_STAGE = "lm"
MODEL_FILE = "model.ngrams"
_COUNTS = "counts.npy"
_MOST_NGRAMS_READ_EACH_TIME = 2_000_000  # a few seconds' work
_LEAST_OVERLAP = 0.1  # a text that has less than this share of the transcripts' words is hardly in their language


class Splitter(NamedTuple):
    """A way to cut text into words other than at its spaces, with a fingerprint of it for cache keys."""

    split: Callable[[str], list[str]]
    fingerprint: str


@dataclass(frozen=True)
class CachedLm:
    """An n-gram model that is made in the cache when it is first needed.

    Attributes:
        entry: Its cache entry.
        name: What messages call it.
        build: Fills the entry.
        sources: The stamps of the files that `build` reads.
    """

    entry: Entry
    name: str
    build: Callable[[Path], dict[str, Any]]
    sources: dict[str, Stamp]

    def file(self) -> Path:
        """Return the model's file, for `NgramModel.load`."""
        if not self.entry.is_filled():
            self.entry.fill(self.build, sources=self.sources)
        return self.entry.folder / MODEL_FILE

    def load(self) -> NgramModel:
        """Return the model, mapped from the cache."""
        return NgramModel.load(self.file())

    def counts(self) -> NDArray:
        """Return how often each word of the vocabulary occurs in the text. Only an estimated model has that."""
        return np.asarray(np.load(self.file().with_name(_COUNTS)))

    def sizes(self) -> list[int]:
        """Return the number of n-grams of each order."""
        self.file()
        return list(self.entry.result()["sizes"])

    def report(self) -> None:
        """Say how large the model is, and repeat what was found wrong when it was made."""
        sizes = self.sizes()
        note(f"the {len(sizes)}-gram of {self.name} has {sizes[0] - 2:,} words and {sum(sizes[1:]):,} longer n-grams")
        for message in self.entry.result().get("warnings", []):
            warn(message)

    def pruned(self, size: int) -> "CachedLm":
        """Return the same model with only `size` n-grams beyond its words."""
        if sum(self.sizes()[1:]) <= size:
            return self
        entry = _entry(self.entry.cache_dir, {"whole": self.entry.key, "size": size})
        return CachedLm(entry, self.name, lambda folder: _save(prune(self.load(), size), folder), {})


def lm_file(settings: ModelSettings, name: str) -> Path:
    """Return the file that the key `name` of the section `lm` names."""
    return named_file(settings.cache_path, f"lm.{name}", getattr(settings.lm, name))


def of_arpa(settings: ModelSettings, path: Path) -> CachedLm:
    """Return the model in an ARPA file."""
    sources = stamps_of([path])
    entry = _entry(settings.cache_path, {"arpa": content_digest(settings.cache_path, path)})
    return CachedLm(entry, str(path), lambda folder: _save(_read(settings, path), folder), sources)


def of_corpus(settings: ModelSettings, corpus: PreparedCorpus, splitter: Splitter | None = None) -> CachedLm:
    """Return the model of `lm.corpus` and the training transcripts, which has all of their words."""
    path = lm_file(settings, "corpus")
    sources = stamps_of([path])
    inputs = {
        "corpus": content_digest(settings.cache_path, path),
        "train": corpus.fingerprints["train"],
        "order": settings.lm.order,
        "normalisation": dict(corpus.normalisation),
        "splitter": splitter.fingerprint if splitter else None,
    }
    build = partial(_estimate, path, corpus, splitter.split if splitter else sentence_words, settings.lm.order)
    return CachedLm(_entry(settings.cache_path, inputs), str(path), build, sources)


def computed(settings: ModelSettings, inputs: dict[str, Any], name: str, compute: Callable[[], NgramModel]) -> CachedLm:
    """Return the model that `compute` makes, and that depends only on `inputs`."""
    return CachedLm(_entry(settings.cache_path, {"of": inputs}), name, lambda folder: _save(compute(), folder), {})


def keep(model: CachedLm | None, kept: KeptLm) -> None:
    """Put a model into a run's folder for `load_kept`, or with None mark the one that is there as unused."""
    if model is None:
        kept.discard()
    elif kept.key() != model.entry.key:
        kept.keep(model.entry.key, {MODEL_FILE: model.file()}, may_link=True)


def load_kept(kept: KeptLm) -> NgramModel:
    """Return the model that a run's folder keeps. The caller has checked its `key`."""
    return NgramModel.load(kept.folder / MODEL_FILE)


def load_arpa(settings: ModelSettings, path: Path) -> NgramModel:
    """Return the model in an ARPA file. Only a large one goes through the cache."""
    if check_size(path, settings.lm.max_ngrams) <= _MOST_NGRAMS_READ_EACH_TIME:
        return read_arpa(path, None)
    return of_arpa(settings, path).load()


def _entry(cache_dir: Path, inputs: dict[str, Any]) -> Entry:
    return Entry(cache_dir, _STAGE, {"version": VERSION, **inputs}, is_bulky=True)


def _save(model: NgramModel, folder: Path) -> dict[str, Any]:
    model.save(folder / MODEL_FILE)
    return {"sizes": model.sizes}


def _read(settings: ModelSettings, path: Path) -> NgramModel:
    with bar("language model", check_size(path, settings.lm.max_ngrams), "n-gram", unit_scale=True) as progress:
        return read_arpa(path, None, progress.update)


def _estimate(
    path: Path, corpus: PreparedCorpus, split: Callable[[str], list[str]], order: int, folder: Path
) -> dict[str, Any]:
    transcripts = corpus.training_texts()
    normalise = corpus.normalise if corpus.normalisation else normaliser_like(transcripts)

    def sentences() -> Iterator[list[str]]:
        lines = read_sentences(path)
        with bar("language model", len(lines), "line", unit_scale=True) as progress:
            for line in lines:
                if words := split(normalise(line)):
                    yield words
                progress.update()

    outside = NumberedText.of(sentences())
    if not len(outside.words):
        raise UserError(f"lm.corpus: no word of {path} is left once it is normalised. Give plain text.")
    warnings = _check_overlap(path, outside.vocabulary, [word for text in transcripts for word in split(text)])
    text = outside.extended(map(split, transcripts), [UNKNOWN_WORD])
    del outside
    with atomic(folder / _COUNTS) as scratch, scratch.open("wb") as file:
        np.save(file, text.counts())
    return _save(estimate_numbered(text, order), folder) | {"warnings": warnings}


def _check_overlap(path: Path, vocabulary: list[str], spoken: list[str]) -> list[str]:
    """Return a warning if the text has hardly any of the words that are spoken in training."""
    written = set(vocabulary)
    shared = sum(word in written for word in spoken)
    if shared >= _LEAST_OVERLAP * len(spoken):
        return []
    return [
        f"lm.corpus: only {shared} of the {len(spoken)} words of the transcripts occur in {path}, which has such "
        f"words as {some(sorted(written - {START, END}), 3)}. Check its language and its spelling."
    ]
