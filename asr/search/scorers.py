"""The interface by which a language model or a list of hotwords adds to the scores of a beam search."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Scorer(Protocol):
    """Scores a transcript token by token. A context is a hashable value that sums up the tokens so far."""

    @property
    def start(self) -> Any:
        """The context before the first token."""

    def after(self, context: Any, token: int) -> Any:
        """Return the context that follows `context` when `token` is emitted."""

    def gains(self, context: Any) -> NDArray:
        """Return what each token would add to the score in this context."""

    def ending(self, context: Any) -> float:
        """Return what the end of the transcript adds to the score in this context."""


class SummedScorers:
    """The scorer that adds up two others."""

    def __init__(self, first: Scorer, second: Scorer) -> None:
        self._first = first
        self._second = second
        self.start = first.start, second.start

    def after(self, context: tuple, token: int) -> tuple:
        return self._first.after(context[0], token), self._second.after(context[1], token)

    def gains(self, context: tuple) -> NDArray:
        return np.asarray(self._first.gains(context[0]) + self._second.gains(context[1]))

    def ending(self, context: tuple) -> float:
        return self._first.ending(context[0]) + self._second.ending(context[1])


class NumberedContexts:
    """Numbers the contexts that one search meets, so that its beam can hold them in a tensor.

    `scorers` has one scorer for each utterance, and `starts` the number of each one's first context.
    """

    def __init__(self, scorers: Sequence[Scorer]) -> None:
        self._entries: list[tuple[Scorer, Any]] = []
        self._numbers: dict[tuple[Scorer, Any], int] = {}
        self.starts = [self._number(scorer, scorer.start) for scorer in scorers]

    def gains(self, numbers: Tensor) -> Tensor:
        """Return each token's gain in each of these contexts, along a new last axis."""
        distinct, places = numbers.unique(return_inverse=True)
        rows = np.stack([scorer.gains(context) for scorer, context in self._look_up(distinct)])
        return torch.from_numpy(rows).to(numbers.device, torch.float32)[places]

    def after(self, numbers: Tensor, tokens: Tensor) -> Tensor:
        """Return the context that follows each of these by its token."""
        pairs = zip(self._look_up(numbers), tokens.flatten().tolist(), strict=True)
        found = [self._number(scorer, scorer.after(context, token)) for (scorer, context), token in pairs]
        return numbers.new_tensor(found).view_as(numbers)

    def endings(self, numbers: Tensor) -> Tensor:
        """Return what the end of the transcript adds in each of these contexts."""
        scores = [scorer.ending(context) for scorer, context in self._look_up(numbers)]
        return torch.tensor(scores, device=numbers.device).view_as(numbers)

    def keep_only(self, numbers: Tensor) -> Tensor:
        """Forget all contexts but these, and return their new numbers."""
        kept = self._look_up(numbers)
        self._entries = []
        self._numbers = {}
        return numbers.new_tensor([self._number(*entry) for entry in kept]).view_as(numbers)

    def _look_up(self, numbers: Tensor) -> list[tuple[Scorer, Any]]:
        return [self._entries[number] for number in numbers.flatten().tolist()]

    def _number(self, scorer: Scorer, context: Any) -> int:
        entry = scorer, context
        number = self._numbers.setdefault(entry, len(self._entries))
        if number == len(self._entries):
            self._entries.append(entry)
        return number
