"""The two decoders of a CTC model: greedy search, and the search through a decoding graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Padded
from asr.inference.chain_words import word_confidences
from asr.inference.decoding import Decoder, Recognition
from asr.inference.graph_decoder import GraphDecoder
from asr.inference.transcript import Word
from asr.inference.transducer_words import words_of_tokens
from asr.models.ctc import CtcModel
from asr.search.ctc import collapse, penalise_blank
from asr.search.lattice import Lattice
from asr.text.units import BLANK, Units

_TEMPERATURE = 1.0  # of the lattice's posteriors


def _log_probs(model: CtcModel, features: Padded) -> tuple[Tensor, Tensor]:
    logits, frames = model(features.values, features.lengths)
    return logits.log_softmax(2), frames


@dataclass(frozen=True)
class GreedyCtcDecoder(Decoder[CtcModel]):
    """Takes the likeliest symbol of each frame, after subtracting `blank_penalty` from blank's score."""

    units: Units
    blank_penalty: float

    def run_network(self, model: CtcModel, features: Padded) -> tuple[Tensor, Tensor]:
        return _log_probs(model, features)

    def search(
        self, model: CtcModel, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> list[Recognition]:
        scores, symbols = penalise_blank(outputs, self.blank_penalty).max(2)
        probabilities = torch.exp(scores).cpu().numpy()
        paths = symbols.cpu().numpy()
        recognitions = []
        for row, count in enumerate(frames.tolist()):
            path = paths[row, :count]
            timed = None if loudness is None else self._timed_words(path, probabilities[row, :count], loudness[row])
            recognitions.append(Recognition({None: self.units.decode(collapse(path).tokens)}, timed))
        return recognitions

    def _timed_words(self, path: NDArray, probabilities: NDArray, loudness: NDArray) -> list[Word]:
        """A token's confidence is its highest probability in any of its frames."""
        tokens, token_frames = collapse(path)
        peaks = np.maximum.reduceat(np.where(path == BLANK, 0, probabilities), token_frames) if tokens else path[:0]
        return words_of_tokens(self.units, tokens, token_frames, peaks, len(path), loudness)


@dataclass(frozen=True)
class CtcGraphDecoder(GraphDecoder[CtcModel]):
    """Searches a graph with the tokens' log-probabilities, and times words by their tokens."""

    units: Units

    def run_network(self, model: CtcModel, features: Padded) -> tuple[Tensor, Tensor]:
        return _log_probs(model, features)

    def search(
        self, model: CtcModel, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> Iterator[Recognition]:
        return super().search(model, penalise_blank(outputs, self.settings.graph_blank_penalty), frames, loudness)

    def lattice_inputs(self) -> dict[str, Any]:
        return super().lattice_inputs() | {"blank_penalty": self.settings.graph_blank_penalty}

    def timed_words(self, lattice: Lattice, acoustic_scale: float, penalty: float, loudness: NDArray) -> list[Word]:
        links = lattice.best_path(acoustic_scale, penalty)
        labels = links["word"][links["word"] > 0].tolist()
        if not labels:
            return []
        path = links["input"][links["input"] > 0] - 1
        spellings = [self.units.encode(self.graph.words[label]) for label in labels]
        sizes = np.array([len(spelling) for spelling in spellings])
        tokens = [token for spelling in spellings for token in spelling]
        # A path that the beam left unfinished may stop inside a word, whether or not that word's label has come.
        heard = collapse(path).frames[: len(tokens)]
        token_frames = np.pad(heard, (0, len(tokens) - len(heard)), constant_values=len(path) - 1)
        spans = _word_spans(path, token_frames[sizes.cumsum() - sizes])
        posteriors = lattice.posteriors(acoustic_scale, penalty, _TEMPERATURE)
        confidences = np.array(word_confidences(lattice, posteriors, labels, spans))
        by_token = np.repeat(confidences ** (1 / sizes), sizes)  # so that a word's tokens multiply to its confidence
        return words_of_tokens(self.units, tokens, token_frames, by_token, len(path), loudness)


def _word_spans(path: NDArray, starts: NDArray) -> NDArray:
    """Return the start and the stop of each word on a path, given their starts. A word stops after its last token."""
    token_stops = np.maximum.accumulate(np.where(path == BLANK, 0, np.arange(1, len(path) + 1)))
    next_starts = np.append(starts[1:], len(path))
    return np.stack([starts, token_stops[next_starts - 1]], 1)
