"""A chain model's words, with their times and confidences."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from asr.data.batch import Padded
from asr.features.fbank import FRAME_SHIFT
from asr.graphs.chain_lang import ChainLang
from asr.graphs.hclg import DecodingGraph
from asr.graphs.pronouncer import SILENCE, Phones
from asr.graphs.tree import UNSEEN
from asr.inference.decoding import check_finite
from asr.inference.graph_decoding import EVEN_WEIGHT
from asr.inference.pauses import without_pauses
from asr.inference.transcript import Word
from asr.models.chain import SUBSAMPLING, ChainModel
from asr.search import DecodeSettings
from asr.search.lattice import Lattice, search_graph

_TEMPERATURE = 2.0  # LF-MMI's posteriors are too sure of themselves
_SLACK = 3  # frames by which another path's label may miss a word and still be that word


@dataclass(frozen=True)
class ChainWords:
    model: ChainModel
    lang: ChainLang
    graph: DecodingGraph
    settings: DecodeSettings
    lm_weight: int
    penalty: float

    def __call__(self, features: Padded, loudness: Sequence[NDArray]) -> Iterator[list[Word]]:
        outputs, frames, _ = self.model(features.values, features.lengths)
        check_finite(outputs)
        rows = [row[:count].numpy() for row, count in zip(outputs.float().cpu(), frames.tolist(), strict=True)]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            yield from pool.map(self._words, rows, loudness)

    @cached_property
    def _phone_of(self) -> dict[int, int]:
        """From the input label of a phone's first frame."""
        return {pdf + 1: phone for row in self.lang.tree.tolist() for phone, pdf in enumerate(row) if pdf != UNSEEN}

    def _words(self, outputs: NDArray, loudness: NDArray) -> list[Word]:
        settings, weights = self.settings, (EVEN_WEIGHT / self.lm_weight, self.penalty)
        lattice = search_graph(self.graph, outputs, settings.graph_beam, settings.max_active, settings.lattice_beam)
        path = lattice.best_path(*weights)
        if not (labels := path["word"][path["word"] > 0].tolist()):
            return []
        # Determinising has moved the word labels, so the phones have to say where a word lies.
        inputs = path["input"][path["input"] > 0].tolist()
        begins = [frame for frame, label in enumerate(inputs) if label in self._phone_of]
        texts = [self.graph.words[label] for label in labels]
        phones = tuple(self._phone_of[inputs[frame]] for frame in begins)
        places = match_phones(phones, [self.lang.pronouncer.variants(text) for text in texts])
        spans = np.array([*begins, len(inputs)])[np.array(places)]
        confidences = _confidences(lattice, lattice.posteriors(*weights, _TEMPERATURE), labels, spans)
        # Nothing in LF-MMI keeps a word's phones from taking in the pauses around it.
        times = (np.array([without_pauses(loudness, *span) for span in spans * SUBSAMPLING]) * FRAME_SHIFT).tolist()
        return [
            Word(text, start, end, sure) for text, (start, end), sure in zip(texts, times, confidences, strict=True)
        ]


def match_phones(phones: Phones, words: list[list[Phones]]) -> list[tuple[int, int]]:
    """The range of `phones` that each word takes, in one of its pronunciations and with optional silences between.

    A path that the beam left unfinished may stop inside a word, whether or not that word's label has come.
    """
    ways: dict[int, list[tuple[int, int]]] = {0: []}  # by the number of phones that they use up
    for count, variants in enumerate(words, 1):
        longer = {}
        for used, spans in ways.items():
            for start in range(used, used + 1 + (phones[used : used + 1] == (SILENCE,))):
                for variant in variants:
                    heard = phones[start : start + len(variant)]
                    if heard == variant or (count == len(words) and heard and heard == variant[: len(heard)]):
                        longer[start + len(heard)] = [*spans, (start, start + len(heard))]
        ways = longer
    return ways[max(ways)]


def _confidences(lattice: Lattice, posteriors: NDArray, labels: list[int], spans: NDArray) -> list[float]:
    """The probability of the paths that have the same word in about the same place."""
    named = np.flatnonzero(lattice.links["word"])
    words, frames = lattice.links["word"][named, None], lattice.link_frames()[named, None]
    # A label comes no earlier than its word's first frame, and no later than the epsilons after its last.
    distances = np.maximum(spans[:, 0] - frames, frames + 0.5 - spans[:, 1]).clip(0)
    distances = np.where(words == labels, distances, np.inf)
    near = distances.min(1) <= _SLACK
    return list(np.bincount(distances.argmin(1)[near], posteriors[named[near]], len(labels)).clip(0, 1).tolist())
