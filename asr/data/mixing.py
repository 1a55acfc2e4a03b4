"""Decides which utterances an epoch holds when corpora are mixed with weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


def repeats_for(weights: Sequence[float], seconds: Sequence[float]) -> list[float]:
    """Return how often an epoch must go through each corpus, so that its share of the audio follows its weight.

    The epoch then holds as much audio as all corpora together.
    """
    return [weight / sum(weights) * sum(seconds) / own for weight, own in zip(weights, seconds, strict=True)]


class Rotation(NamedTuple):
    """A fixed number of places in each epoch, which some utterances take in turn, all equally often.

    The places are spread evenly over the utterances, from the shortest to the longest. So a place holds an utterance
    of about the same length in every epoch, and the batches can be planned once.

    Attributes:
        members: The indices of the utterances, shortest first.
        places: The number of places, which may be below or above that of the utterances.
        part: The part of the places that this rotation stands for.
        parts: The number of parts, to which the places are dealt like cards.
    """

    members: NDArray
    places: int
    part: int = 0
    parts: int = 1

    @property
    def own_places(self) -> NDArray:
        """The places of this part."""
        return np.arange(self.part, self.places, self.parts)

    def in_epoch(self, epoch: int) -> NDArray:
        """Return the utterance at each place."""
        return self._shifted(epoch * self.places % len(self.members))

    def longest(self) -> NDArray:
        """Return the longest utterance that each place ever holds."""
        return self._shifted(len(self.members) - math.gcd(len(self.members), self.places))

    def _shifted(self, shift: int) -> NDArray:
        return self.members[(self.own_places * len(self.members) + shift) // self.places]
