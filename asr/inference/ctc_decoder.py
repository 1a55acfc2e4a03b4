"""The decoders of a CTC model."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Padded
from asr.inference.decoding import Decoder, Recognition
from asr.models.ctc import CtcModel
from asr.search.ctc import collapse
from asr.text.units import BLANK, Units


@dataclass(frozen=True)
class GreedyCtcDecoder(Decoder[CtcModel]):
    """Takes the likeliest symbol of each frame, after subtracting `blank_penalty` from blank's score."""

    units: Units
    blank_penalty: float

    def run_network(self, model: CtcModel, features: Padded) -> tuple[Tensor, Tensor]:
        logits, frames = model(features.values, features.lengths)
        return logits.log_softmax(2), frames

    def search(
        self, model: CtcModel, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> list[Recognition]:
        scores = outputs.clone()
        scores[:, :, BLANK] -= self.blank_penalty
        paths = scores.argmax(2).cpu().numpy()
        recognitions = []
        for row, count in enumerate(frames.tolist()):
            recognitions.append(Recognition({None: self.units.decode(collapse(paths[row, :count]).tokens)}))
        return recognitions
