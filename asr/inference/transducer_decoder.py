"""The decoder of a transducer: greedy or beam search, for a whole batch at once on the model's device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from numpy.typing import NDArray
from torch import Tensor

from asr.data.batch import Padded
from asr.errors import UserError, some
from asr.inference.copies import averaged_over_copies
from asr.inference.decoding import Decoder, Recognition
from asr.inference.transducer_words import timed_words
from asr.models.transducer import Transducer
from asr.ops.wide_products import fast_wide_products
from asr.progress import warn
from asr.search import DecodeSettings, search, start_search
from asr.search.hotwords import Hotwords
from asr.search.scorers import Scorer, SummedScorers
from asr.search.stream import SearchStream
from asr.text.phrases import checked_phrases, unspellable
from asr.text.units import UNKNOWN, Units

_MOST_NAMED = 50


@dataclass(frozen=True)
class TransducerDecoder(Decoder[Transducer]):
    """Searches as `settings.method` says. Beam search adds the scores of `fusion` and of `hotwords`."""

    units: Units
    settings: DecodeSettings
    fusion: Scorer | None = None
    hotwords: Hotwords | None = None

    @property
    def _scorer(self) -> Scorer | None:
        if self.fusion and self.hotwords:
            return SummedScorers(self.fusion, self.hotwords)
        return self.fusion or self.hotwords

    @property
    def _search_settings(self) -> DecodeSettings:
        if not self.fusion:
            return self.settings
        penalty = self.settings.blank_penalty + self.settings.fusion_blank_penalty
        return replace(self.settings, blank_penalty=penalty, fusion_blank_penalty=0.0)

    def with_hotwords(self, phrases: Iterable[str]) -> Self:
        listed = dict.fromkeys(checked_phrases(phrases))
        if not listed:
            return replace(self, hotwords=None)
        if self.settings.method != "beam":
            raise UserError("hotwords need beam search. Add the override decode=beam.")
        lost = unspellable(listed, self.units)
        named = some([f"'{phrase}'" for phrase in lost], _MOST_NAMED)
        if len(lost) == len(listed):
            raise UserError(f"the model's units cannot spell any hotword: {named}. Spell them as its transcripts do.")
        if lost:
            warn(
                f"the model's units cannot spell {len(lost)} of the {len(listed)} hotwords, which are left out: {named}"
            )
        spelt = listed.keys() - set(lost)
        return replace(self, hotwords=Hotwords(spelt, self.units, self.settings.hotword_bonus))

    def stream(self, model: Transducer) -> SearchStream:
        """Return a search of its own for one stream of encoder frames."""
        device = model.joint.output.weight.device
        return SearchStream(partial(start_search, model, 1, device, self._search_settings, self._scorer))

    def run_network(self, model: Transducer, features: Padded) -> tuple[Tensor, Tensor]:
        def encode(copy: Padded) -> tuple[Tensor, Tensor]:
            encoded, frames, _ = model.encode(copy.values, copy.lengths)
            return encoded, frames

        return averaged_over_copies(encode, features, self.settings)

    def search(
        self, model: Transducer, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> list[Recognition]:
        with fast_wide_products(model.joint):
            return self._recognise(model, outputs, frames, loudness)

    def _recognise(
        self, model: Transducer, outputs: Tensor, frames: Tensor, loudness: Sequence[NDArray] | None
    ) -> list[Recognition]:
        recognitions = []
        for row, tokens in enumerate(search(model, outputs, frames, self._search_settings, self._scorer)):
            timed = None
            if loudness is not None:
                timed = timed_words(model, self.units, outputs[row, : int(frames[row])], tokens, loudness[row])
            words = self.units.decode(token for token in tokens if token != UNKNOWN)
            recognitions.append(Recognition({None: words}, timed))
        return recognitions
