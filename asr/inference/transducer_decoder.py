"""The decoder of a transducer: greedy or beam search, for a whole batch at once on the model's device."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Padded
from asr.inference.decoding import Decoder, Recognition
from asr.inference.transducer_words import timed_words
from asr.models.transducer import Transducer
from asr.search import DecodeSettings, search
from asr.search.fusion import Fusion
from asr.text.units import UNKNOWN, Units


@dataclass(frozen=True)
class TransducerDecoder(Decoder[Transducer]):
    """Searches as `settings.method` says. Beam search adds the scores of the language model in `fusion`."""

    units: Units
    settings: DecodeSettings
    fusion: Fusion | None = None

    def run_network(self, model: Transducer, features: Padded) -> tuple[Tensor, Tensor]:
        encoded, frames, _ = model.encode(features.values, features.lengths)
        return encoded, frames

    def search(
        self, model: Transducer, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> list[Recognition]:
        recognitions = []
        for row, tokens in enumerate(search(model, outputs, frames, self.settings, self.fusion)):
            timed = None
            if loudness is not None:
                timed = timed_words(model, self.units, outputs[row, : int(frames[row])], tokens, loudness[row])
            words = self.units.decode(token for token in tokens if token != UNKNOWN)
            recognitions.append(Recognition({None: words}, timed))
        return recognitions
