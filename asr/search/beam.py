"""Frame-synchronous beam search. Paths that spell the same tokens add up, as they do in the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from asr.models.transducer import Predictor, Transducer
from asr.ops.transfer import to_device
from asr.search.fusion import FusedSearch, Fusion
from asr.text.units import BLANK, UNKNOWN

# Two polynomial hashes modulo a 31-bit prime identify a token sequence without overflowing int64.
_PRIME = 2**31 - 1
_BASES = (1_103_515_245, 1_664_525_013)


class _Beam(NamedTuple):
    """The hypotheses of a batch. Each field has the shape (B, hypotheses, ...)."""

    score: Tensor
    state: Tensor  # the predictor's
    hashes: Tensor  # of its tokens
    parent: Tensor  # the hypothesis that this one grew from, as the frame began
    tokens: Tensor  # what it has emitted in this frame
    lm_state: Tensor  # see `FusedSearch`

    def take(self, index: Tensor) -> "_Beam":
        rows = torch.arange(len(index), device=index.device)[:, None]
        return _Beam(*(field[rows, index] for field in self))


def _log_probs(model: Transducer, frame: Tensor, beam: _Beam, blank_penalty: float) -> Tensor:
    pred = model.predictor.output(beam.state.flatten(0, 1)).unflatten(0, beam.score.shape)
    logits = model.joint.logits(frame[:, None], pred)
    logits[..., BLANK] -= blank_penalty
    return logits.float().log_softmax(2)


def _extend(
    predictor: Predictor, beam: _Beam, log_probs: Tensor, symbol: int, bases: Tensor, lm: FusedSearch | None
) -> _Beam:
    """Return the best continuations by one token other than blank and <unk>, which is the frame's `symbol`-th."""
    scores = beam.score[..., None] + log_probs
    if lm:
        scores += lm.gains(beam.lm_state)
    scores[..., : UNKNOWN + 1] = -torch.inf
    best, index = scores.flatten(1).topk(beam.score.shape[1])
    vocab_size = log_probs.shape[2]
    grown = beam.take(index // vocab_size)
    token = (index % vocab_size)[..., None]
    grown.tokens[..., symbol] = token[..., 0]
    state = predictor.advance(grown.state.flatten(0, 1), token.flatten()).view_as(grown.state)
    lm_state = lm.after(grown.lm_state, token) if lm else grown.lm_state
    return grown._replace(score=best, state=state, lm_state=lm_state, hashes=(grown.hashes * bases + token) % _PRIME)


def _merge(parts: list[_Beam], size: int) -> _Beam:
    """Sum the probabilities of hypotheses with the same tokens, and keep the best `size` of them."""
    pool = _Beam(*(torch.cat(fields, 1) for fields in zip(*parts, strict=True)))
    same = (pool.hashes[:, :, None] == pool.hashes[:, None]).all(3) & pool.score.isfinite()[:, None]
    total = torch.where(same, pool.score[:, None], -torch.inf).logsumexp(2)
    total = total.masked_fill(same.tril(-1).any(2) | ~pool.score.isfinite(), -torch.inf)
    best, index = total.topk(size)
    return pool.take(index)._replace(score=best)


@torch.no_grad()
def beam_search(
    model: Transducer,
    enc: Tensor,
    frames: Tensor,
    size: int = 4,
    max_symbols: int = 1,
    blank_penalty: float = 0.0,
    fusion: Fusion | None = None,
) -> tuple[list[list[int]], list[float]]:
    """Return each utterance's best tokens, and their log-probability plus the score that `fusion` adds.

    Fusion runs on the CPU. Without it, the search waits for the device only once, to fetch the result.
    """
    batch, max_frames, _ = enc.shape
    device = enc.device
    frames = to_device(frames, device)
    bases = to_device(torch.tensor(_BASES), device)
    max_symbols = model.joint.tokens_per_frame(max_symbols)
    slots = torch.arange(size, device=device).expand(batch, size)
    no_tokens = slots.new_full((batch, size, max_symbols), BLANK)
    state = model.predictor.start(batch * size, device).unflatten(0, (batch, size))
    score = torch.where(slots == 0, 0.0, -torch.inf)
    hashes = slots.new_zeros(batch, size, 2)
    beam = _Beam(score, state, hashes, slots, no_tokens, torch.zeros_like(slots))
    lm = FusedSearch(fusion) if fusion else None
    history = []
    for t in range(max_frames):
        beam = beam._replace(parent=slots, tokens=no_tokens)
        growing = beam
        ended = []
        for symbol in range(max_symbols):
            log_probs = _log_probs(model, enc[:, t], growing, blank_penalty)
            ended.append(growing._replace(score=growing.score + log_probs[..., BLANK]))
            growing = _extend(model.predictor, growing, log_probs, symbol, bases, lm)
        if not model.joint.monotonic:  # in Graves's lattice only a blank ends a frame
            blank = _log_probs(model, enc[:, t], growing, blank_penalty)[..., BLANK]
            growing = growing._replace(score=growing.score + blank)
        ended.append(growing)
        running = frames > t
        pairs = zip(_merge(ended, size), beam, strict=True)
        beam = _Beam(*(torch.where(running.view(-1, *[1] * (new.dim() - 1)), new, old) for new, old in pairs))
        history.append((beam.parent, beam.tokens))

    # Trace each utterance's best hypothesis back through the frames.
    rows = torch.arange(batch, device=device)
    score, slot = (beam.score + lm.endings(beam.lm_state) if lm else beam.score).max(1)
    emitted = slots.new_empty(batch, max_frames, max_symbols)
    for t, (parent, tokens) in reversed(list(enumerate(history))):
        emitted[:, t] = tokens[rows, slot]
        slot = parent[rows, slot]
    return [row[row != BLANK].tolist() for row in emitted.flatten(1).cpu()], score.tolist()
