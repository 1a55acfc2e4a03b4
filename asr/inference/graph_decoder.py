"""The decoder that searches a graph. The network runs on its device, and the search on all of torch's threads."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.graphs.hclg import DecodingGraph
from asr.inference.decoding import Decoder, Hypotheses, ModelT, Recognition, Weights
from asr.inference.transcript import Word
from asr.search import DecodeSettings
from asr.search.compacting import compact
from asr.search.lattice import GraphSearch, Lattice
from asr.search.rescoring import Rescorer

EVEN_WEIGHT = 10  # Kaldi's chain recipes scale acoustic scores by 10, so at this LM weight both scores count equally


@dataclass(frozen=True)
class GraphDecoder(Decoder[ModelT]):
    """Searches a decoding graph once, and takes the lattice's best path for each LM weight and insertion penalty."""

    graph: DecodingGraph
    settings: DecodeSettings
    rescorer: Rescorer | None = field(default=None, kw_only=True)

    @abstractmethod
    def timed_words(self, lattice: Lattice, acoustic_scale: float, penalty: float, loudness: NDArray) -> list[Word]:
        """Return the words of the lattice's best path, with their times and confidences."""

    @cached_property
    def _search(self) -> GraphSearch:
        return GraphSearch(self.graph)

    @property
    def swept_weights(self) -> list[Weights]:
        return [(lm_weight, penalty) for penalty in self.settings.penalties for lm_weight in self.settings.lm_weights]

    def sweeping(self, lm_weights: Sequence[int], penalties: Sequence[float]) -> Self:
        return replace(self, settings=replace(self.settings, lm_weights=tuple(lm_weights), penalties=tuple(penalties)))

    def lattice_inputs(self) -> dict[str, Any]:
        settings = self.settings
        return {"graph": self.graph.digest, "beams": [settings.graph_beam, settings.max_active, settings.lattice_beam]}

    def search(
        self, model: ModelT, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> Iterator[Recognition]:
        rows = [row[:count].numpy() for row, count in zip(outputs.float().cpu(), frames.tolist(), strict=True)]
        _ = self._search  # made here, or each thread would copy the graph
        pool = ThreadPoolExecutor(torch.get_num_threads())
        loudness_by_row: Sequence[NDArray | None] = [None] * len(rows) if loudness is None else loudness
        recognitions = pool.map(self.recognise, rows, loudness_by_row)
        pool.shutdown(wait=False)  # the threads finish this batch while the caller starts the next
        return recognitions

    def recognise(self, outputs: NDArray, loudness: NDArray | None = None) -> Recognition:
        """Return what is found in one utterance's outputs, of shape (frames, classes)."""
        settings = self.settings
        lattice = self._search(outputs, settings.graph_beam, settings.max_active, settings.lattice_beam)
        if loudness is None:
            return self.recognise_lattice(compact(lattice))
        return self.recognise_with_times(lattice, loudness)

    def recognise_with_times(self, lattice: Lattice, loudness: NDArray) -> Recognition:
        """Return what a lattice with frames holds, and the times of the words that the first swept weights choose."""
        lm_weight, penalty = self.swept_weights[0]
        rescored = self._rescored(lattice)
        timed = self.timed_words(rescored, EVEN_WEIGHT / lm_weight, penalty, loudness)
        return Recognition(self._hypotheses(rescored), timed, lattice.complete)

    def recognise_lattice(self, lattice: Lattice) -> Recognition:
        first_pass = self._hypotheses(lattice)
        if self.rescorer is None:
            return Recognition(first_pass, None, lattice.complete, lattice)
        return Recognition(self._hypotheses(self._rescored(lattice)), None, lattice.complete, lattice, first_pass)

    def _rescored(self, lattice: Lattice) -> Lattice:
        return self.rescorer.rescore(lattice, self.settings.rescore_beam) if self.rescorer else lattice

    def _hypotheses(self, lattice: Lattice) -> Hypotheses:
        hypotheses: Hypotheses = {}
        for lm_weight, penalty in self.swept_weights:
            labels = self.choose_labels(lattice, EVEN_WEIGHT / lm_weight, penalty)
            hypotheses[lm_weight, penalty] = self.words_of(labels)
        return hypotheses

    def choose_labels(self, lattice: Lattice, acoustic_scale: float, penalty: float) -> list[int]:
        """Return the output labels of the transcript that the lattice gives under these weights."""
        return lattice.best_words(acoustic_scale, penalty)

    def words_of(self, labels: Sequence[int]) -> list[str]:
        """Return the words that a path with these output labels spells."""
        return [self.graph.words[label] for label in labels]
