"""Builds and loads the decoding graph, HCLG: the topology and context, composed with the lexicon and n-gram."""

import contextlib
import os
import struct
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import kaldifst
import kaldilm
import numpy as np
from numpy.typing import NDArray

from asr.errors import SettingError, UserError, check_range, explaining_full_disk
from asr.files import atomic, check_room
from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.lexicon_fst import lexicon_fst
from asr.graphs.pronouncer import NO_PHONE, NOISE, Phones
from asr.graphs.tree import UNSEEN
from asr.integrity import DamagedFile
from asr.text.arpa import MAX_NGRAMS
from asr.text.lexicon_file import Weights
from asr.text.ngrams import END, START, NgramModel
from asr.text.symbols import read_symbols, write_symbols

_BACKOFF = "#0"
_RESERVED_SYMBOLS = (START, END, _BACKOFF, "<eps>")
# Without it, a second thread could save the silenced descriptor, and put that back for good.
_STDERR_LOCK = threading.Lock()
# OpenFst's const layout: a header that ends with three numbers, then the states, then the arcs.
_HEADER = struct.Struct("<41x3q")
_STATE = np.dtype([("final", "<f4"), ("first", "<u4"), ("arcs", "<u4"), ("epsilons", "<u4"), ("_", "<u4")])
_ARC = np.dtype([("input", "<u4"), ("word", "<u4"), ("cost", "<f4"), ("target", "<u4")])


@dataclass(frozen=True)
class LmSettings:
    """The word language model that decoding uses. A trained run can be decoded again with another one.

    Attributes:
        arpa: The path of an ARPA file, plain or gzipped. Without one, a chain model's n-gram is estimated from text,
            and a transducer uses no language model.
        text: The path of a Kaldi text file from which a chain model's n-gram is estimated, in place of the training
            transcripts.
        order: The order of the estimated n-gram, from 1 to 6.
        max_ngrams: An ARPA file with more n-grams than this is refused, since all of them are held in memory.
    """

    arpa: str | None = None
    text: str | None = None
    order: int = 3
    max_ngrams: int | None = MAX_NGRAMS

    def __post_init__(self) -> None:
        check_range("order", self.order, 1, 6)
        check_range("max_ngrams", self.max_ngrams, 1)
        if self.arpa and self.text:
            raise SettingError("text", self.text, "null when lm.arpa is set")

    def arpa_file(self) -> Path | None:
        """Return the absolute path of `arpa`, if that is set. Raises `UserError` if there is no such file."""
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
        """Map a stored graph. Raises `DamagedFile` if a file is missing, or shows signs of damage."""
        path = folder / "HCLG.fst"
        start, states, arcs = _read_header(path)
        graph = cls(
            read_symbols(folder / "words.txt"),
            start,
            np.asarray(np.memmap(path, _STATE, "r", _HEADER.size, states)),
            np.asarray(np.memmap(path, _ARC, "r", _HEADER.size + states * _STATE.itemsize, arcs)),
        )
        if graph.words[-1] != END:
            raise DamagedFile(folder / "words.txt", "is cut short")
        if not graph._is_well_formed():
            raise DamagedFile(path, "is damaged")
        return graph

    def _is_well_formed(self) -> bool:
        """Return whether all indices are in range, which the compiled search takes for granted."""
        ends = self.states["first"].astype(np.int64) + self.states["arcs"]
        arcs_follow_each_other = np.array_equal(ends, np.append(self.states["first"][1:], len(self.arcs)))
        # A sound arc may be all zeros too, but a zeroed one is an epsilon arc that its state has not counted.
        has_zeroed_arc = np.count_nonzero(self.arcs["input"] == 0) != self.states["epsilons"].sum()
        return bool(
            arcs_follow_each_other
            and not has_zeroed_arc
            and 0 <= self.start < len(self.states)
            and (self.states["epsilons"] <= self.states["arcs"]).all()
            and self.arcs["target"].max() < len(self.states)
            and self.arcs["word"].max() < len(self.words)
        )


def _read_header(path: Path) -> tuple[int, int, int]:
    """Return a stored graph's start state, and its numbers of states and arcs."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None
    if len(header) < _HEADER.size:
        raise DamagedFile(path, "is cut short")
    start, states, arcs = _HEADER.unpack(header)
    if min(states, arcs) < 1 or path.stat().st_size != _HEADER.size + states * _STATE.itemsize + arcs * _ARC.itemsize:
        raise DamagedFile(path, "is damaged or cut short")
    return start, states, arcs


def usable_pronunciations(lang: ChainLang, word: str) -> dict[Phones, Weights]:
    """Return the word's pronunciations that hold speech and use only phones that occurred in training."""
    variants = {} if word in _RESERVED_SYMBOLS else lang.pronouncer.weighted_variants(word)
    return {
        phones: weights
        for phones, weights in variants.items()
        if max(phones) > NOISE and all(lang.tree[0, phone] != UNSEEN for phone in phones)
    }


def build(lang: ChainLang, settings: LangSettings, lm: NgramModel, folder: Path) -> None:
    """Write HCLG.fst, words.txt and lm.arpa to `folder`, for the words of `lm` that have a usable pronunciation."""
    pronunciations = {word: usable_pronunciations(lang, word) for word in sorted(lm.words)}
    entries = {word: variants for word, variants in pronunciations.items() if variants}
    if not entries:
        raise UserError(
            "no word of the language model has a pronunciation. Check their case, lm.arpa and lang.lexicon."
        )
    symbols = ["<eps>", *entries, _BACKOFF, START, END]
    write_symbols(folder / "words.txt", symbols)
    lm.restricted(entries).write(folder / "lm.arpa")
    lexicon, disambiguation_symbols = lexicon_fst(list(entries.values()), len(lang.tree), settings)
    graph = _compose(lexicon, _grammar_fst(folder))
    if not graph.num_states:
        raise UserError("the language model allows no sentence of words that have a pronunciation. Check lm.arpa.")
    kaldifst.determinize_star(graph, use_log=True)
    kaldifst.minimize_encoded(graph)
    graph = _compose(_context_fst(lang.tree, disambiguation_symbols), graph)
    kaldifst.arcsort(graph, "ilabel")
    with atomic(folder / "HCLG.fst") as scratch, _silence_stderr():
        if not kaldifst.StdConstFst(graph).write(str(scratch)):
            _explain_failed_write(scratch, folder / "HCLG.fst")


def _explain_failed_write(scratch: Path, path: Path) -> NoReturn:
    """Raise an `OSError` for the file at `path`, which OpenFst could not write at `scratch` and gives no reason for."""
    with explaining_full_disk(path):
        check_room(scratch)
    raise OSError(f"cannot write {path}. Check the free space, and run the same command again.")


def _compose(left: Any, right: Any) -> Any:
    kaldifst.arcsort(left, "olabel")
    kaldifst.arcsort(right, "ilabel")
    return kaldifst.compose(left, right)


@contextlib.contextmanager
def _silence_stderr() -> Iterator[None]:
    """Discard what is written to standard error. kaldilm and OpenFst report their progress and failures there."""
    with _STDERR_LOCK, open(os.devnull, "wb") as sink:
        sys.stderr.flush()
        saved = os.dup(2)
        try:
            os.dup2(sink.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _grammar_fst(folder: Path) -> Any:
    """Build G, the n-gram as an FST, from the lm.arpa and words.txt in `folder`."""
    path = folder / "G.fst"
    words = str(folder / "words.txt")
    try:
        with _silence_stderr():
            kaldilm.arpa2fst(str(folder / "lm.arpa"), str(path), disambig_symbol=_BACKOFF, read_symbol_table=words)
            grammar = kaldifst.StdVectorFst.read(str(path))
        if grammar is None:  # kaldilm does not notice that its write has failed
            _explain_failed_write(path, path)
        return grammar
    finally:
        path.unlink(missing_ok=True)


def _context_fst(tree: NDArray, disambiguation_symbols: range) -> Any:
    """Build HC, which maps pdfs to phones.

    Between two phones it is in the state of the left context. Within a phone it is in the state of that phone's pair
    of pdfs, which has the self-loop.
    """
    rows, context_of = np.unique(tree, axis=0, return_inverse=True)
    context_of = context_of.ravel()
    contexts = len(rows)
    start = int(context_of[NO_PHONE])
    lines = []
    phone_of = {}
    # OpenFst takes the state on the first line as the start.
    for context in [start, *(other for other in range(contexts) if other != start)]:
        for phone, pdf in enumerate(rows[context].tolist()):
            if pdf != UNSEEN:
                phone_of[pdf] = phone
                lines.append(f"{context} {contexts + pdf // 2} {pdf + 1} {phone}")
        lines += [f"{context} {context} 0 {symbol}" for symbol in disambiguation_symbols]
        lines.append(str(context))  # every context is a final state
    for pdf, phone in phone_of.items():
        inside = contexts + pdf // 2
        lines += [f"{inside} {inside} {pdf + 2} 0", f"{inside} {context_of[phone]} 0 0"]
    return kaldifst.compile("\n".join(lines))
