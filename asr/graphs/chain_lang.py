"""What a chain model's training takes from text: the pronunciations, the context tree and the denominator."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from asr.errors import UserError, check_choice, check_fields, check_range
from asr.files import atomic, read_json, write_text
from asr.graphs import phone_lm, training_graphs
from asr.graphs.jumps import Jumps
from asr.graphs.pronouncer import Pronouncer
from asr.graphs.tree import tie_by_count
from asr.integrity import DamagedFile
from asr.ops.lfmmi import Graph
from asr.text.g2p import G2p
from asr.text.lexicon_file import Weights
from asr.text.symbols import write_symbols

_G2P_PREFIX = "g2p_"  # of the G2P model's arrays in graphs.npz


@dataclass(frozen=True)
class LangSettings:
    """How a chain model's phones, pdfs and denominator graph are made from the training text.

    Attributes:
        lexicon: Where pronunciations come from. This is a lexicon file, "letters" to spell each word, "words" to give
            frequent words phones of their own, or "auto" for the corpus's lexicon if it has one and letters otherwise.
        split_words: Whether a word that the lexicon lacks is cut into the longest words that it has. This is for
            scripts that are written without spaces.
        g2p: Whether a word that a lexicon file lacks gets a pronunciation from a grapheme-to-phoneme model, which is
            learnt from that lexicon. If false, such a word is trained as noise and cannot be recognised.
        drop_stress: Whether a 0, 1 or 2 at the end of a lexicon's phone is dropped, as in the CMU dictionary's AH0.
        context: With "biphone", a phone's most frequent left contexts get pdfs of their own. With "monophone", none do.
        max_pdfs: No further biphone gets pdfs of its own once there are this many. Every phone has two pdfs even
            beyond this limit.
        min_count: A biphone gets pdfs of its own only if it occurs this often, and the phone's other contexts do too.
        phone_order: The order of the denominator's phone n-gram, from 2 to 4.
        extra_histories: At order 4, the phone n-gram has this many histories of three phones besides all those of two.
        silence_at_edges: The probability of a silence at the start and at the end of an utterance.
        silence_between: The probability of a silence between two words. In decoding, a lexicon may give a word its own.
    """

    lexicon: str = "auto"
    split_words: bool = False
    context: str = "biphone"
    max_pdfs: int = 4000
    min_count: float = 100.0
    phone_order: int = 4
    extra_histories: int = 2000
    silence_at_edges: float = 0.8
    silence_between: float = 0.2
    g2p: bool = True
    drop_stress: bool = False

    def __post_init__(self) -> None:
        check_choice("context", self.context, "monophone", "biphone")
        check_range("max_pdfs", self.max_pdfs, 2)
        check_range("min_count", self.min_count, 0, above=True)
        check_range("phone_order", self.phone_order, 2, 4)
        check_range("extra_histories", self.extra_histories, 0)
        check_fields(self, "silence_at_edges silence_between", 0, 1, above=True, below=True)


@dataclass(frozen=True, eq=False)
class ChainLang:
    """The counterpart of Kaldi's lang directory, tree and den.fst."""

    pronouncer: Pronouncer
    tree: NDArray  # see `tie_by_count`
    denominator: Graph
    begun: NDArray  # for each arc of the denominator, the phone that it begins

    FILES: ClassVar[tuple[str, ...]] = ("lang.json", "graphs.npz")  # those that `load` reads

    @classmethod
    def fit(cls, pronouncer: Pronouncer, sentences: Sequence[Sequence[str]], settings: LangSettings) -> "ChainLang":
        """Estimate the tree and the denominator from the training transcripts."""
        pronounced = map(pronouncer.choices, sentences)
        counts = phone_lm.expected_counts(pronounced, settings.silence_at_edges, settings.silence_between)
        tree = tie_by_count(
            phone_lm.shorten_histories(counts, 1),
            len(pronouncer.phones),
            biphones=settings.context == "biphone",
            max_pdfs=settings.max_pdfs,
            min_count=settings.min_count,
        )
        histories = phone_lm.select_histories(counts, settings.phone_order, settings.extra_histories)
        return cls(pronouncer, tree, *training_graphs.denominator(histories, tree))

    @cached_property
    def pdfs(self) -> int:
        return int(self.tree.max()) + 2

    @cached_property
    def numerators(self) -> training_graphs.Numerators:
        return training_graphs.Numerators(self.pronouncer, self.denominator, self.begun)

    def numerators_with_leak(self, leak: float) -> training_graphs.Numerators:
        """Return numerators that also have paths for phone sequences which the training text lacks."""
        jumps = Jumps(self.denominator, self.begun, self.tree, leak) if leak else None
        return training_graphs.Numerators(self.pronouncer, self.denominator, self.begun, jumps)

    @cached_property
    def fingerprint(self) -> str:
        """This is a hash of the pronunciations and the tree, which are all that a decoding graph depends on here."""
        g2p = self.pronouncer.g2p
        pronunciations = json.dumps(_stored(self.pronouncer)) + (g2p.fingerprint if g2p else "")
        return hashlib.sha256(pronunciations.encode() + self.tree.tobytes()).hexdigest()[:16]

    def save(self, folder: Path, header: Mapping[str, object] | None = None) -> None:
        """Write the lang into `folder`. The entries of `header`, such as a format version, come first in lang.json."""
        record = dict(header or {}) | _stored(self.pronouncer)
        write_text(folder / "lang.json", json.dumps(record, ensure_ascii=False))
        arrays = {"tree": self.tree, "begun": self.begun, **self.denominator.arrays()}
        if self.pronouncer.g2p:
            arrays |= {_G2P_PREFIX + name: array for name, array in self.pronouncer.g2p.arrays().items()}
        with atomic(folder / "graphs.npz") as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
        # These two files are for people and other tools, and are never read back.
        self.pronouncer.lexicon().write(folder / "lexicon.txt")
        write_symbols(folder / "phones.txt", self.pronouncer.phones)

    @classmethod
    def load(cls, folder: Path, read: Callable[[Path], dict[str, Any]] = read_json) -> "ChainLang":
        """Read a saved lang. `read` gives the content of its lang.json in the current format.

        Raises `DamagedFile` if a file is missing, or shows signs of damage.
        """
        with _reading(folder / "lang.json") as path:
            stored = read(path)
            stored.pop("format", None)
            stored["words"] = {word: list(map(tuple, variants)) for word, variants in stored["words"].items()}
            weights = stored.get("weights", {})
            stored["weights"] = {word: [Weights(*each) for each in variants] for word, variants in weights.items()}
            pronouncer = Pronouncer(**stored)
        with _reading(folder / "graphs.npz") as path, path.open("rb") as file:
            arrays = dict(np.load(file))
            tree = arrays.pop("tree")
            begun = arrays.pop("begun")
            of_g2p = [name for name in arrays if name.startswith(_G2P_PREFIX)]
            if of_g2p:
                g2p = G2p(**{name.removeprefix(_G2P_PREFIX): arrays.pop(name) for name in of_g2p})
                pronouncer = replace(pronouncer, g2p=g2p)
            denominator = Graph(**arrays)
        if len(tree) != len(pronouncer.phones):
            raise DamagedFile(path, "does not fit lang.json beside it, so one of them is damaged")
        return cls(pronouncer, tree, denominator, begun)


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    """Turn the many errors that a damaged JSON or zip file can cause into a `DamagedFile`."""
    try:
        yield path
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise DamagedFile(path, "is damaged") from None


def _stored(pronouncer: Pronouncer) -> dict[str, object]:
    stored = {field.name: getattr(pronouncer, field.name) for field in fields(pronouncer)}
    del stored["g2p"]  # its arrays are stored with the graphs
    if not pronouncer.weights:
        del stored["weights"]  # so that such a lang has the fingerprint and the bytes of one in the first format
    return stored
