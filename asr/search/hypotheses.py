"""The hypotheses of a batched beam search, and what the RNN-T's and the TDT's steps both do with them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from asr.models.transducer import Transducer
from asr.ops.transfer import to_device
from asr.search.scorers import NumberedContexts
from asr.text.units import BLANK, UNKNOWN

# Two polynomial hashes modulo a 31-bit prime identify a token sequence without overflowing int64.
_PRIME = 2**31 - 1
_BASES = (1_103_515_245, 1_664_525_013)


@dataclass(frozen=True)
class Beam:
    """The hypotheses of a batch. Each field has the shape (B, hypotheses, ...). An empty slot scores -inf."""

    score: Tensor
    state: Tensor  # the predictor's
    hashes: Tensor  # of its tokens
    parent: Tensor  # the hypothesis that this one grew from, as the frame began
    tokens: Tensor  # what it has emitted in this frame, padded with BLANK
    confidences: Tensor  # of those tokens
    context: Tensor  # see `NumberedContexts`

    def take(self, index: Tensor) -> Self:
        """Return a copy of the hypotheses that `index` (B, N) names in each utterance."""
        rows = torch.arange(len(index), device=index.device)[:, None]
        return type(self)(*(field[rows, index] for field in vars(self).values()))

    def where(self, chosen: Tensor, other: Self) -> Self:
        """Return these hypotheses for the utterances that are `chosen` (B), and `other`'s for the rest."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(torch.where(chosen.view(-1, *[1] * (own.dim() - 1)), own, rest) for own, rest in pairs))

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Return each utterance's hypotheses from all the parts."""
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(torch.cat(field, 1) for field in fields))

    def merged(self, size: int) -> tuple[Self, Tensor]:
        """Sum the probabilities of hypotheses with the same tokens, and keep the best `size` sums, the best first.

        A sum goes on with the history of its likeliest member. Also return which of these hypotheses are the members
        of each sum, as a mask (B, size, hypotheses).
        """
        same = (self.hashes[:, :, None] == self.hashes[:, None]).all(3)
        members = torch.where(same, self.score[:, None], -torch.inf)
        leads = members.argmax(2) == torch.arange(same.shape[1], device=same.device)
        best, index = torch.where(leads, members.logsumexp(2), -torch.inf).topk(size)
        return replace(self.take(index), score=best), same.gather(1, index[..., None].expand(-1, -1, same.shape[2]))


BeamT = TypeVar("BeamT", bound=Beam)


class FrameStep(ABC, Generic[BeamT]):
    """Moves a beam on by one frame. It never emits <unk>."""

    def __init__(
        self,
        model: Transducer,
        device: torch.device,
        max_symbols: int,
        blank_penalty: float,
        contexts: NumberedContexts | None,
    ) -> None:
        self._model = model
        self._max_symbols = max_symbols
        self._blank_penalty = blank_penalty
        self._contexts = contexts
        self._bases = to_device(torch.tensor(_BASES), device)

    @abstractmethod
    def first(self, beam: Beam) -> BeamT:
        """Return the beam before the first frame, with any fields that this step adds."""

    @abstractmethod
    def __call__(self, frame: Tensor, beam: BeamT, running: Tensor | None) -> BeamT:
        """Return the beam after `frame` (B, H). With `running` (B), the result of the other utterances is not used."""

    def _log_probs(self, logits: Tensor) -> Tensor:
        """Return the log-probabilities of the tokens that have these logits, which may be changed in place."""
        if self._blank_penalty:
            logits[..., BLANK] -= self._blank_penalty
        return logits.float().log_softmax(-1)

    def _continuations(self, scores: Tensor, context: Tensor) -> Tensor:
        """Add the scorer's gains to each token's score, and rule out blank and <unk>, all in place."""
        if self._contexts:
            scores += self._contexts.gains(context)
        scores[..., : UNKNOWN + 1] = -torch.inf
        return scores

    def _grown(self, beam: BeamT, index: Tensor, symbol: int, token: Tensor, confidence: Tensor) -> BeamT:
        """Return the hypotheses `index` with `token` as the frame's `symbol`-th, but their old scores and states."""
        grown = beam.take(index)
        grown.tokens[..., symbol] = token
        grown.confidences[..., symbol] = confidence
        context = self._contexts.after(grown.context, token) if self._contexts else grown.context
        return replace(grown, context=context, hashes=(grown.hashes * self._bases + token[..., None]) % _PRIME)


def confidence_of(token: Tensor, blank: Tensor) -> Tensor:
    """Return a token's share of the probability of all tokens but blank, given the two log-probabilities."""
    probability = token.exp()
    return probability / torch.maximum(-blank.expm1(), probability)
