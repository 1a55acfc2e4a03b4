"""Searches one endless stream of encoder frames, which the caller divides into utterances."""

from collections.abc import Callable

import torch
from torch import Tensor

from asr.search.emissions import ChunkSearch, Emission
from asr.text.units import UNKNOWN


class SearchStream:
    """A search that takes frames as they arrive. It never gives out <unk>.

    What `accept` and `finish` return for an utterance is the result of searching it whole, however it was cut.

    Args:
        start_search: Returns a new search for a batch of one utterance.

    Attributes:
        frames: The number of frames that the stream has accepted. Its tokens' frames are counted in the same way.
        pending: The likeliest tokens after the final ones. Later frames can change them.
    """

    def __init__(self, start_search: Callable[[], ChunkSearch]) -> None:
        self._start_search = start_search
        self.frames = 0
        self._start_utterance()

    def _start_utterance(self) -> None:
        self._search = self._start_search()
        self._first_frame = self.frames
        self._last_final: Emission | None = None
        self.pending: list[Emission] = []

    @property
    def _last_token(self) -> Emission | None:
        return self.pending[-1] if self.pending else self._last_final

    @property
    def has_tokens(self) -> bool:
        """Whether the best hypothesis of the present utterance has a token."""
        return self._last_token is not None

    @property
    def frames_since_token(self) -> int:
        """The number of frames after that hypothesis's last token, or in the whole utterance if it has none."""
        last = self._last_token
        return self.frames - (self._first_frame if last is None else last.frame + 1)

    def accept(self, enc: Tensor) -> list[Emission]:
        """Search further frames `enc` (T, H), and return the tokens that have become final."""
        if not len(enc):
            return []
        final = self._given_out(self._search.advance(enc[None], torch.tensor([len(enc)])))
        self.frames += len(enc)
        self.pending = self._given_out(self._search.best(ended=False))
        if final:
            self._last_final = final[-1]
        return final

    def finish(self) -> list[Emission]:
        """End the utterance, and return its remaining tokens. Further frames begin a new one."""
        remaining = self._given_out(self._search.best(ended=True))
        self._start_utterance()
        return remaining

    def _given_out(self, batch: list[list[Emission]]) -> list[Emission]:
        return [each._replace(frame=self._first_frame + each.frame) for each in batch[0] if each.token != UNKNOWN]
