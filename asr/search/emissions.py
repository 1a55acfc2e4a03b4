"""What a transducer's searches have in common: the record of an emitted token, and the interface for chunks."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor


class Emission(NamedTuple):
    """A token, with the frame that emitted it and its share there of the probability of all tokens but blank."""

    token: int
    frame: int
    confidence: float


class ChunkSearch(ABC):
    """A search through a batch of utterances, whose result does not depend on how their frames are cut into chunks.

    It hands out tokens as soon as they are final, and forgets them, so that its memory does not grow.
    """

    @abstractmethod
    def advance(self, enc: Tensor, frames: Tensor) -> list[list[Emission]]:
        """Search the next chunk `enc` (B, T, H), and return the tokens of each utterance that have become final.

        `frames` holds each utterance's number of real frames in the chunk. One with fewer than T has ended.
        """

    @abstractmethod
    def best(self, ended: bool) -> list[list[Emission]]:
        """Return each utterance's likeliest tokens after the final ones, given that it has `ended` or goes on."""

    def whole(self, enc: Tensor, frames: Tensor) -> list[list[int]]:
        """Return the tokens of utterances that lie in one chunk."""
        final = self.advance(enc, frames)
        return [[each.token for each in first + rest] for first, rest in zip(final, self.best(True), strict=True)]
