"""The decoder of a chain model. The network runs on its device, and the graph search on all of torch's threads."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Padded
from asr.graphs.hclg import DecodingGraph
from asr.inference.chain_words import ChainWordTimer
from asr.inference.decoding import Decoder, Recognition, Weights
from asr.models.chain import ChainModel
from asr.search import DecodeSettings
from asr.search.lattice import search_graph

EVEN_WEIGHT = 10  # Kaldi's chain recipes scale acoustic scores by 10, so at this LM weight both scores count equally


@dataclass(frozen=True)
class ChainDecoder(Decoder[ChainModel]):
    """Searches a decoding graph once, and takes the lattice's best path for each LM weight and insertion penalty."""

    graph: DecodingGraph
    settings: DecodeSettings
    timer: ChainWordTimer

    @property
    def swept_weights(self) -> list[Weights]:
        return [(lm_weight, penalty) for penalty in self.settings.penalties for lm_weight in self.settings.lm_weights]

    def sweeping(self, lm_weights: Sequence[int], penalties: Sequence[float]) -> Self:
        return replace(self, settings=replace(self.settings, lm_weights=tuple(lm_weights), penalties=tuple(penalties)))

    def run_network(self, model: ChainModel, features: Padded) -> tuple[Tensor, Tensor]:
        outputs, frames, _ = model(features.values, features.lengths)
        return outputs, frames

    def search(
        self, model: ChainModel, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> Iterator[Recognition]:
        rows = [row[:count].numpy() for row, count in zip(outputs.float().cpu(), frames.tolist(), strict=True)]
        pool = ThreadPoolExecutor(torch.get_num_threads())
        loudness_by_row: Sequence[NDArray | None] = [None] * len(rows) if loudness is None else loudness
        recognitions = pool.map(self.recognise, rows, loudness_by_row)
        pool.shutdown(wait=False)  # the threads finish this batch while the caller starts the next
        return recognitions

    def recognise(self, outputs: NDArray, loudness: NDArray | None = None) -> Recognition:
        """Return what is found in one utterance's outputs, of shape (frames, pdfs)."""
        settings = self.settings
        lattice = search_graph(self.graph, outputs, settings.graph_beam, settings.max_active, settings.lattice_beam)
        hypotheses: dict[Weights | None, list[str]] = {}
        for lm_weight, penalty in self.swept_weights:
            labels = lattice.best_words(EVEN_WEIGHT / lm_weight, penalty)
            hypotheses[lm_weight, penalty] = [self.graph.words[label] for label in labels]
        if loudness is None:
            return Recognition(hypotheses, complete=lattice.complete)
        acoustic_scale = EVEN_WEIGHT / settings.lm_weights[0]
        timed = self.timer.timed_words(lattice, self.graph.words, acoustic_scale, settings.penalties[0], loudness)
        return Recognition(hypotheses, timed, lattice.complete)
