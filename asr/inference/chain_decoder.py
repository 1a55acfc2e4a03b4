"""The decoder of a chain model."""

from dataclasses import dataclass

from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Padded
from asr.inference.chain_words import ChainWordTimer
from asr.inference.graph_decoder import GraphDecoder
from asr.inference.transcript import Word
from asr.models.chain import ChainModel
from asr.search.lattice import Lattice


@dataclass(frozen=True)
class ChainDecoder(GraphDecoder[ChainModel]):
    """Searches a graph with the outputs of the chain head, and times words by their phones."""

    timer: ChainWordTimer

    def run_network(self, model: ChainModel, features: Padded) -> tuple[Tensor, Tensor]:
        outputs, frames, _ = model(features.values, features.lengths)
        return outputs, frames

    def timed_words(self, lattice: Lattice, acoustic_scale: float, penalty: float, loudness: NDArray) -> list[Word]:
        return self.timer.timed_words(lattice, self.graph.words, acoustic_scale, penalty, loudness)
