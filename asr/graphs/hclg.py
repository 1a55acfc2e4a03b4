"""The decoding graph: topology and context, composed with the determinised product of lexicon and n-gram."""

import contextlib
import math
import os
import struct
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import kaldifst
import kaldilm
import numpy as np
from numpy.typing import NDArray

from asr.errors import SettingError, UserError, check_range
from asr.files import write_text
from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.pronouncer import NO_PHONE, NOISE, SILENCE, Phones
from asr.graphs.tree import UNSEEN
from asr.text.ngrams import END, START, NgramModel

_BACKOFF = "#0"
_NO_WORDS = (START, END, _BACKOFF, "<eps>")


@dataclass(frozen=True)
class LmSettings:
    arpa: str | None = None  # a file, plain or gzipped; without one, the n-gram is estimated
    text: str | None = None  # a Kaldi text file to estimate it from, in place of the training transcripts
    order: int = 3

    def __post_init__(self) -> None:
        check_range("order", self.order, 1, 6)
        if self.arpa and self.text:
            raise SettingError("text", self.text, "null when lm.arpa is set")

    def arpa_file(self) -> Path | None:
        if self.arpa and not Path(self.arpa).expanduser().is_file():
            raise UserError(f"lm.arpa: {self.arpa} is not a file. Check the path.")
        return Path(self.arpa).expanduser().resolve() if self.arpa else None


@dataclass(frozen=True)
class DecodingGraph:
    """HCLG.fst, mapped into memory. An input label is a pdf plus 1, and each state's epsilon arcs come first."""

    words: list[str]
    start: int
    states: NDArray
    arcs: NDArray

    FILES: ClassVar[tuple[str, ...]] = ("HCLG.fst", "words.txt")

    @classmethod
    def load(cls, folder: Path) -> "DecodingGraph":
        # OpenFst's const layout: a header that ends with these three numbers, then the states, then the arcs.
        header = struct.Struct("<41x3q")
        state = np.dtype([("final", "<f4"), ("first", "<u4"), ("arcs", "<u4"), ("epsilons", "<u4"), ("_", "<u4")])
        arc = np.dtype([("input", "<u4"), ("word", "<u4"), ("cost", "<f4"), ("target", "<u4")])
        path = folder / "HCLG.fst"
        with path.open("rb") as file:
            start, states, arcs = header.unpack(file.read(header.size))
        lines = (folder / "words.txt").read_text(encoding="utf-8").split("\n")[:-1]
        return cls(
            [line.rpartition(" ")[0] for line in lines],
            start,
            np.asarray(np.memmap(path, state, "r", header.size, states)),
            np.asarray(np.memmap(path, arc, "r", header.size + states * state.itemsize, arcs)),
        )


def sayable(lang: ChainLang, word: str) -> list[Phones]:
    """The word's pronunciations that hold speech, and only phones that the model has been trained on."""
    variants = [] if word in _NO_WORDS else lang.pronouncer.variants(word)
    return [each for each in variants if max(each) > NOISE and all(lang.tree[0, phone] != UNSEEN for phone in each)]


def build(lang: ChainLang, settings: LangSettings, lm: NgramModel, folder: Path) -> None:
    """Write HCLG.fst, words.txt and lm.arpa, for the words of `lm` that can be said."""
    entries = {word: variants for word in sorted(lm.words) if (variants := sayable(lang, word))}
    if not entries:
        raise UserError(
            "no word of the language model has a pronunciation. Check their case, lm.arpa and lang.lexicon."
        )
    symbols = ["<eps>", *entries, _BACKOFF, START, END]
    write_text(folder / "words.txt", "".join(f"{word} {index}\n" for index, word in enumerate(symbols)))
    lm.restricted(entries).write(folder / "lm.arpa")
    lexicon, marks = _lexicon(list(entries.values()), len(lang.tree), settings)
    graph = _composed(lexicon, _grammar(folder))
    if not graph.num_states:
        raise UserError("the language model allows no sentence of words that have a pronunciation. Check lm.arpa.")
    kaldifst.determinize_star(graph, use_log=True)
    kaldifst.minimize_encoded(graph)
    graph = _composed(_context(lang.tree, marks), graph)
    kaldifst.arcsort(graph, "ilabel")
    if not kaldifst.StdConstFst(graph).write(str(folder / "HCLG.fst")):
        raise OSError(f"cannot write {folder / 'HCLG.fst'}. Check the free space.")


def _composed(left: Any, right: Any) -> Any:
    kaldifst.arcsort(left, "olabel")
    kaldifst.arcsort(right, "ilabel")
    return kaldifst.compose(left, right)


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """kaldilm's C++ reports each section that it reads."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _grammar(folder: Path) -> Any:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, _hushed():
        path, words = str(Path(scratch, "G.fst")), str(folder / "words.txt")
        kaldilm.arpa2fst(str(folder / "lm.arpa"), path, disambig_symbol=_BACKOFF, read_symbol_table=words)
        return kaldifst.StdVectorFst.read(path)


def _lexicon(entries: list[list[Phones]], phones: int, settings: LangSettings) -> tuple[Any, range]:
    """Phones -> words, and the marks that keep it determinisable. They tell homophones apart, and end a word that
    begins another. The first stands for a back-off, the second follows a silence that could also begin a word."""
    uses = Counter(each for variants in entries for each in variants)
    prefixes = {each[:size] for each in uses for size in range(1, len(each))}
    start, loop, paused, states = 0, 1, 2, 3
    lines: list[str] = []

    def boundary(source: int, phone: int, word: int, pause: float) -> None:
        lines.append(f"{source} {loop} {phone} {word} {-math.log1p(-pause)}")
        lines.append(f"{source} {paused} {phone} {word} {-math.log(pause)}")

    boundary(start, 0, 0, settings.silence_at_edges)
    marked: Counter[Phones] = Counter()
    for word, variants in enumerate(entries, 1):
        for each in variants:
            if uses[each] > 1 or each in prefixes:
                marked[each] += 1
            labels = (*each, phones + 1 + marked[each]) if each in marked else each
            source = loop
            for position, label in enumerate(labels[:-1]):
                lines.append(f"{source} {states} {label} {0 if position else word}")
                source, states = states, states + 1
            boundary(source, labels[-1], word if len(labels) == 1 else 0, settings.silence_between)
    if any(each[0] == SILENCE for each in uses):
        lines += [f"{paused} {states} {SILENCE} 0", f"{states} {loop} {phones + 1} 0"]
    else:
        lines.append(f"{paused} {loop} {SILENCE} 0")
    lines += [f"{loop} {loop} {phones} {len(entries) + 1}", str(loop)]
    return kaldifst.compile("\n".join(lines)), range(phones, phones + 2 + max(marked.values(), default=0))


def _context(tree: NDArray, marks: range) -> Any:
    """Pdfs -> phones. A state for each pair of pdfs holds its self-loop; one for each context lies between phones."""
    rows, context_of = np.unique(tree, axis=0, return_inverse=True)
    context_of, contexts = context_of.ravel(), len(rows)
    lines, phone_of = [], {}
    for context in sorted(range(contexts), key=lambda context: context != context_of[NO_PHONE]):  # the start first
        for phone, pdf in enumerate(rows[context].tolist()):
            if pdf != UNSEEN:
                phone_of[pdf] = phone
                lines.append(f"{context} {contexts + pdf // 2} {pdf + 1} {phone}")
        lines += [*(f"{context} {context} 0 {mark}" for mark in marks), str(context)]
    for pdf, phone in phone_of.items():
        inside = contexts + pdf // 2
        lines += [f"{inside} {inside} {pdf + 2} 0", f"{inside} {context_of[phone]} 0 0"]
    return kaldifst.compile("\n".join(lines))
