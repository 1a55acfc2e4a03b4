"""Decoding a whole set with a graph: the network on its device, the search on all of torch's threads."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Batch, SpeechDataset
from asr.data.sampler import evaluation_batches
from asr.devices import full_precision
from asr.graphs.hclg import DecodingGraph
from asr.models.chain import ChainModel
from asr.search import DecodeSettings
from asr.search.lattice import search_graph

EVEN_WEIGHT = 10  # Kaldi's chain recipes scale acoustic scores by 10, so this LM weight means equal weights


class Recognised(NamedTuple):
    words: dict[tuple[int, float], list[str]]  # for each LM weight and insertion penalty
    complete: bool  # see `Lattice`


def recognise(graph: DecodingGraph, settings: DecodeSettings, outputs: NDArray) -> Recognised:
    lattice = search_graph(graph, outputs, settings.graph_beam, settings.max_active, settings.lattice_beam)
    words = {
        (weight, penalty): [graph.words[word] for word in lattice.best_words(EVEN_WEIGHT / weight, penalty)]
        for penalty in settings.penalties
        for weight in settings.lm_weights
    }
    return Recognised(words, lattice.complete)


@torch.no_grad()
def decode_with_graph(
    model: ChainModel, dataset: SpeechDataset, graph: DecodingGraph, settings: DecodeSettings, device: torch.device
) -> Iterator[tuple[Batch, Tensor, Tensor, Iterator[Recognised]]]:
    """For each batch: itself, the network's outputs and their lengths, and what was found in each utterance."""
    batches = evaluation_batches([utterance.duration for utterance in dataset.utterances], settings.batch_seconds)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        searching = []  # one batch behind, so that no thread waits for a batch's longest utterance
        for batch in dataset.load(batches, device):
            with full_precision():
                outputs, frames, _ = model(batch.inputs.values, batch.inputs.lengths)
            rows = [row[:count].numpy() for row, count in zip(outputs.float().cpu(), frames.tolist(), strict=True)]
            searching.append((batch, outputs, frames, pool.map(partial(recognise, graph, settings), rows)))
            if len(searching) > 1:
                yield searching.pop(0)
        yield from searching
