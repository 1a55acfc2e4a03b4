"""All that a chain model's training takes from text: pronunciations, the tree and the denominator."""

import hashlib
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asr.errors import UserError, check_choice, check_fields, check_range
from asr.files import atomic, check_format, read_json, write_text
from asr.graphs import phone_lm, training_graphs
from asr.graphs.pronouncer import Pronouncer
from asr.graphs.tree import tie_by_count
from asr.ops.lfmmi import Graph

FORMAT = 1


@dataclass(frozen=True)
class LangSettings:
    lexicon: str = "auto"  # the corpus's if it has one, else "letters"; or "words"; or a file
    split_words: bool = False  # for scripts without spaces: cut unknown words into the longest known ones
    context: str = "biphone"
    max_pdfs: int = 4000
    min_count: float = 100.0  # occurrences that a biphone needs for pdfs of its own
    phone_order: int = 4
    extra_histories: int = 2000  # of three phones, at order 4
    silence_at_edges: float = 0.8
    silence_between: float = 0.2

    def __post_init__(self) -> None:
        check_choice("context", self.context, "monophone", "biphone")
        check_range("max_pdfs", self.max_pdfs, 2)
        check_range("min_count", self.min_count, 0, above=True)
        check_range("phone_order", self.phone_order, 2, 4)
        check_range("extra_histories", self.extra_histories, 0)
        check_fields(self, "silence_at_edges silence_between", 0, 1, above=True, below=True)


@dataclass(frozen=True, eq=False)
class ChainLang:
    pronouncer: Pronouncer
    tree: NDArray  # see `tie_by_count`
    denominator: Graph
    begun: NDArray  # the phone that each of its arcs begins

    @classmethod
    def fit(cls, pronouncer: Pronouncer, sentences: Sequence[Sequence[str]], settings: LangSettings) -> "ChainLang":
        pauses = settings.silence_at_edges, settings.silence_between
        counts = phone_lm.expected_counts(map(pronouncer.alternatives, sentences), *pauses)
        tying = settings.context == "biphone", settings.max_pdfs, settings.min_count
        tree = tie_by_count(phone_lm.shortened(counts, 1), len(pronouncer.phones), *tying)
        histories = phone_lm.select_histories(counts, settings.phone_order, settings.extra_histories)
        return cls(pronouncer, tree, *training_graphs.denominator(histories, tree))

    @cached_property
    def pdfs(self) -> int:
        return int(self.tree.max()) + 2

    @cached_property
    def numerators(self) -> training_graphs.Numerators:
        return training_graphs.Numerators(self.pronouncer, self.denominator, self.begun)

    @cached_property
    def fingerprint(self) -> str:
        """Of all that a decoding graph takes from here."""
        return hashlib.sha256(json.dumps(_stored(self.pronouncer)).encode() + self.tree.tobytes()).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        write_text(folder / "lang.json", json.dumps({"format": FORMAT} | _stored(self.pronouncer), ensure_ascii=False))
        with atomic(folder / "graphs.npz") as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, tree=self.tree, begun=self.begun, **self.denominator.arrays())
        # These two are for people and other tools.
        self.pronouncer.lexicon().write(folder / "lexicon.txt")
        write_text(folder / "phones.txt", "".join(f"{name} {i}\n" for i, name in enumerate(self.pronouncer.phones)))

    @classmethod
    def load(cls, folder: Path) -> "ChainLang":
        stored = read_json(folder / "lang.json")
        check_format(folder / "lang.json", stored.pop("format", None), FORMAT)
        stored["words"] = {word: list(map(tuple, variants)) for word, variants in stored["words"].items()}
        try:
            with np.load(folder / "graphs.npz") as file:
                arrays = dict(file)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{folder / 'graphs.npz'} is damaged ({error}). Restore it.") from None
        tree, begun = arrays.pop("tree"), arrays.pop("begun")
        return cls(Pronouncer(**stored), tree, Graph(**arrays), begun)


def _stored(pronouncer: Pronouncer) -> dict[str, object]:
    return {field.name: getattr(pronouncer, field.name) for field in fields(pronouncer)}
