"""Builds and loads the decoding graph, HCLG: the topology and context, composed with the lexicon and n-gram."""

import contextlib
import hashlib
import json
import os
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import kaldifst
import kaldilm
import numpy as np
from numpy.typing import NDArray

from asr.errors import UserError, explaining_full_disk
from asr.files import atomic, check_room
from asr.graphs.graph_lang import GraphLang
from asr.integrity import DamagedFile
from asr.progress import warn
from asr.text.arpa import write_arpa
from asr.text.ngrams import END, START, NgramModel
from asr.text.symbols import read_symbols, write_symbols

ARPA_FILE = "lm.arpa"
_BACKOFF = "#0"
_MANY_NGRAMS = 4_000_000
_GIB_PER_NGRAM = 2.4e-6  # as measured for 2 million
_RESERVED_SYMBOLS = (START, END, _BACKOFF, "<eps>")
# Without it, a second thread could save the silenced descriptor, and put that back for good.
_STDERR_LOCK = threading.Lock()
# OpenFst's const layout: a header that ends with three numbers, then the states, then the arcs.
_HEADER = struct.Struct("<41x3q")
_STATE = np.dtype([("final", "<f4"), ("first", "<u4"), ("arcs", "<u4"), ("epsilons", "<u4"), ("_", "<u4")])
_ARC = np.dtype([("input", "<u4"), ("word", "<u4"), ("cost", "<f4"), ("target", "<u4")])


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

    @cached_property
    def digest(self) -> str:
        """A hash of the graph's content."""
        digest = hashlib.sha256(json.dumps([self.words, self.start]).encode())
        for array in self.states, self.arcs:
            digest.update(array.view(np.uint8).data)
        return digest.hexdigest()[:16]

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


def usable_words(lang: GraphLang, words: Iterable[str]) -> list[str]:
    """Return those of the words that a graph can hold, in their order."""
    return lang.usable(word for word in words if word not in _RESERVED_SYMBOLS)


def build(lang: GraphLang, lm: NgramModel, folder: Path) -> None:
    """Write HCLG.fst, words.txt and lm.arpa to `folder`, for the words of `lm` that the model can put out."""
    words = usable_words(lang, sorted(lm.words))
    if not words:
        raise UserError(lang.no_usable_word)
    _warn_if_large(sum(lm.sizes[1:]))
    write_symbols(folder / "words.txt", ["<eps>", *words, _BACKOFF, START, END])
    write_arpa(lm.restricted(set(words)), folder / ARPA_FILE)
    lexicon, topology = lang.transducers(words)
    graph = _compose(lexicon, _grammar_fst(folder))
    if not graph.num_states:
        raise UserError("the language model allows no sentence of words that have a pronunciation. Check lm.arpa.")
    kaldifst.determinize_star(graph, use_log=True)
    kaldifst.minimize_encoded(graph)
    graph = _compose(topology, graph)
    kaldifst.arcsort(graph, "ilabel")
    with atomic(folder / "HCLG.fst") as scratch, _silence_stderr():
        if not kaldifst.StdConstFst(graph).write(str(scratch)):
            _explain_failed_write(scratch, folder / "HCLG.fst")


def _warn_if_large(ngrams: int) -> None:
    if ngrams > _MANY_NGRAMS:
        warn(
            f"building a graph of {ngrams:,} n-grams may take about {ngrams * _GIB_PER_NGRAM:.0f} GiB of memory. "
            "With lm.graph_ngrams=2000000, the model is pruned for the graph, and lattices are rescored with all of it."
        )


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
            kaldilm.arpa2fst(str(folder / ARPA_FILE), str(path), disambig_symbol=_BACKOFF, read_symbol_table=words)
            grammar = kaldifst.StdVectorFst.read(str(path))
        if grammar is None:  # kaldilm does not notice that its write has failed
            _explain_failed_write(path, path)
        return grammar
    finally:
        path.unlink(missing_ok=True)
