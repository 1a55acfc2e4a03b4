"""One frame of a TDT's beam search.

A hypothesis is a sequence of tokens, and holds the probability that its paths land on each of the next frames. So the
durations are summed over, as in the loss, and never take up slots of the beam.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.search.hypotheses import Beam, FrameStep, confidence_of
from asr.text.units import BLANK

_LEAST_SHARE = -7.0  # paths that land on a frame with a smaller log-share of their hypothesis are dropped


@dataclass(frozen=True)
class TdtBeam(Beam):
    """A beam whose predictor reads a hypothesis's last token only when its output is needed."""

    landing: Tensor  # for this frame and each that it can reach: the log-share of the paths that land there
    unread: Tensor  # the token that `state` and `pred` still lack, or BLANK
    pred: Tensor  # the predictor's output


class _Arcs(NamedTuple):
    """The arcs that leave each hypothesis in this frame. Each field has the shape (B, hypotheses, ...)."""

    blank: Tensor  # its log-probability
    durations: Tensor  # the log-probability of moving on by each number of frames
    tokens: Tensor  # the best tokens
    scores: Tensor  # their log-probabilities, with the scorer's gains
    confidences: Tensor


class TdtStep(FrameStep[TdtBeam]):
    """Extends the hypotheses that land on the frame. A CPU skips the others, and a GPU, which would wait, does not."""

    def first(self, beam: Beam) -> TdtBeam:
        landing = beam.score.new_full((*beam.score.shape, self._model.joint.durations[-1] + 1), -torch.inf)
        landing[..., 0] = 0
        pred = self._model.predictor.output(beam.state.flatten(0, 1)).unflatten(0, beam.score.shape)
        return TdtBeam(**vars(beam), landing=landing, unread=torch.full_like(beam.parent, BLANK), pred=pred)

    def __call__(self, frame: Tensor, beam: TdtBeam, running: Tensor | None) -> TdtBeam:
        size = beam.score.shape[1]
        now, later = _split(beam.score, beam.landing)
        if running is not None:
            now = torch.where(running[:, None], now, -torch.inf)
        ended: list[TdtBeam] = []
        for symbol in range(self._max_symbols):
            places = _places_to_score(now)
            if not len(places):
                break
            beam = self._caught_up(beam, places)
            arcs = self._arcs(frame, beam, places)
            later = later.logaddexp((now + arcs.blank)[..., None] + arcs.durations[..., 1:])
            ended.append(_leaving(beam, later))
            beam = self._extended(beam, now, arcs, symbol)
            now, later = _split(beam.score, beam.landing)
            # What is already too unlikely for the beam is not worth another token.
            worst_kept = torch.cat([part.score for part in (*ended, beam)], 1).topk(size).values[:, -1:]
            now = torch.where(beam.score >= worst_kept, now, -torch.inf)
        later[..., 0] = later[..., 0].logaddexp(now)  # as in greedy search, a frame that is full is left
        pool = TdtBeam.pooled([*ended, _leaving(beam, later)])
        beam, members = pool.merged(size)
        landing = torch.where(members[..., None], pool.landing[:, None], -torch.inf).logsumexp(2)
        shares = torch.where(beam.score.isfinite()[..., None], landing - beam.score[..., None], -torch.inf)
        return replace(beam, landing=F.pad(shares, (0, 1), value=-torch.inf))

    def _caught_up(self, beam: TdtBeam, places: Tensor) -> TdtBeam:
        """Return the beam in which the predictor has read every token of the hypotheses at `places`."""
        state, pred, unread = (field.flatten(0, 1) for field in (beam.state, beam.pred, beam.unread))
        if places.is_cpu:
            places = places[unread[places] != BLANK]
            if not len(places):
                return beam
        tokens = unread[places]
        before = state[places]
        behind = (tokens != BLANK).view(-1, *[1] * (state.dim() - 1))
        after = torch.where(behind, self._model.predictor.advance(before, tokens), before)
        return replace(
            beam,
            state=state.index_copy(0, places, after).view_as(beam.state),
            pred=pred.index_copy(0, places, self._model.predictor.output(after)).view_as(beam.pred),
            unread=unread.index_fill(0, places, BLANK).view_as(beam.unread),
        )

    def _arcs(self, frame: Tensor, beam: TdtBeam, places: Tensor) -> _Arcs:
        """Return the arcs of the hypotheses at `places`, and zeros for the others."""
        joint = self._model.joint
        batch, size = beam.score.shape
        logits = joint.logits(frame[places // size], beam.pred.flatten(0, 1)[places])
        log_probs = self._log_probs(logits[:, : joint.classes])
        durations = log_probs.new_full((len(places), beam.landing.shape[2]), -torch.inf)
        for frames, column in zip(joint.durations, logits[:, joint.classes :].float().log_softmax(1).T, strict=True):
            durations[:, frames] = column
        continuations = self._continuations(log_probs.clone(), beam.context.flatten()[places])
        scores, tokens = continuations.topk(min(size, joint.classes))
        blank = log_probs[:, BLANK]
        found = _Arcs(blank, durations, tokens, scores, confidence_of(log_probs.gather(1, tokens), blank[:, None]))
        spread = (field.new_zeros(batch * size, *field.shape[1:]).index_copy_(0, places, field) for field in found)
        return _Arcs(*(field.unflatten(0, (batch, size)) for field in spread))

    def _extended(self, beam: TdtBeam, now: Tensor, arcs: _Arcs, symbol: int) -> TdtBeam:
        """Return the best continuations by one token, which is the frame's `symbol`-th."""
        best, index = (now[..., None] + arcs.scores).flatten(1).topk(now.shape[1])
        source = index // arcs.scores.shape[2]
        token = arcs.tokens.flatten(1).gather(1, index)
        grown = self._grown(beam, source, symbol, token, arcs.confidences.flatten(1).gather(1, index))
        landing = arcs.durations.gather(1, source[..., None].expand_as(arcs.durations))
        return replace(grown, score=best, landing=landing, unread=token)


def _split(score: Tensor, landing: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probability of the paths that land on this frame, and of those that land on each later one."""
    now = torch.where(landing[..., 0] > _LEAST_SHARE, score + landing[..., 0], -torch.inf)
    return now, score[..., None] + landing[..., 1:]


def _leaving(beam: TdtBeam, later: Tensor) -> TdtBeam:
    """Return the hypotheses with only the paths in `later`, which `landing` holds as they are until the merge."""
    return replace(beam, score=later.logsumexp(2), landing=later)


def _places_to_score(now: Tensor) -> Tensor:
    """Return the hypotheses to run the joint network for, numbered through the whole batch."""
    if now.is_cpu:
        return now.flatten().isfinite().nonzero()[:, 0]
    return torch.arange(now.numel(), device=now.device)
