"""The two decoders of a CTC model: greedy search, and the search through a decoding graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Padded
from asr.inference.decoding import Decoder, Recognition
from asr.inference.transcript import Word
from asr.inference.transducer_words import words_of_tokens
from asr.models.ctc import CtcModel
from asr.search.ctc import collapse, penalise_blank
from asr.text.units import BLANK, Units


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
