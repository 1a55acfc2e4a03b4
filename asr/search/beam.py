"""Frame-synchronous beam search. Paths that spell the same tokens add up, as they do in the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from asr.models.transducer import Transducer
from asr.ops.transfer import to_device
from asr.text.units import BLANK, UNKNOWN

# Two polynomial hashes modulo a 31-bit prime name a token sequence without overflowing int64.
_PRIME, _BASES = 2**31 - 1, (1_103_515_245, 1_664_525_013)


class _Beam(NamedTuple):
    """Each field is (B, hypotheses, ...)."""

    score: Tensor
    context: Tensor
    name: Tensor  # the two hashes
    parent: Tensor  # the hypothesis that this one grew from, as the frame began
    tokens: Tensor  # what it has emitted in this frame

    def take(self, index: Tensor) -> "_Beam":
        rows = torch.arange(len(index), device=index.device)[:, None]
        return _Beam(*(field[rows, index] for field in self))


def _extend(beam: _Beam, log_probs: Tensor, symbol: int, bases: Tensor) -> _Beam:
    """The best continuations by one real token."""
    scores = beam.score[..., None] + log_probs
    scores[..., : UNKNOWN + 1] = -torch.inf
    best, index = scores.flatten(1).topk(beam.score.shape[1])
    grown, token = beam.take(index // log_probs.shape[2]), (index % log_probs.shape[2])[..., None]
    grown.tokens[..., symbol] = token[..., 0]
    context = torch.cat([grown.context[..., 1:], token], 2)
    return grown._replace(score=best, context=context, name=(grown.name * bases + token) % _PRIME)


def _merge(parts: list[_Beam], size: int) -> _Beam:
    """Sum equal hypotheses into the first of them, and keep the best."""
    pool = _Beam(*(torch.cat(fields, 1) for fields in zip(*parts, strict=True)))
    same = (pool.name[:, :, None] == pool.name[:, None]).all(3) & pool.score.isfinite()[:, None]
    total = torch.where(same, pool.score[:, None], -torch.inf).logsumexp(2)
    total = total.masked_fill(same.tril(-1).any(2) | ~pool.score.isfinite(), -torch.inf)
    best, index = total.topk(size)
    return pool.take(index)._replace(score=best)


@torch.no_grad()
def beam_search(
    model: Transducer, enc: Tensor, frames: Tensor, size: int = 4, max_symbols: int = 1, blank_penalty: float = 0.0
) -> tuple[list[list[int]], list[float]]:
    """Each utterance's best tokens and their log-probability. Waits for the device only to fetch them."""
    (batch, max_frames, _), device = enc.shape, enc.device
    frames, bases = to_device(frames, device), to_device(torch.tensor(_BASES), device)
    slots = torch.arange(size, device=device).expand(batch, size)
    silence = slots.new_full((batch, size, max_symbols), BLANK)
    context = model.predictor.start_context(batch * size, device).unflatten(0, (batch, size))
    beam = _Beam(torch.where(slots == 0, 0.0, -torch.inf), context, slots.new_zeros(batch, size, 2), slots, silence)
    history = []
    for t in range(max_frames):
        beam = growing = beam._replace(parent=slots, tokens=silence)
        ended = []
        for symbol in range(max_symbols + 1):
            logits = model.joint.logits(enc[:, t, None], model.predictor(growing.context))
            logits[..., BLANK] -= blank_penalty
            log_probs = logits.float().log_softmax(2)
            ended.append(growing._replace(score=growing.score + log_probs[..., BLANK]))
            if symbol < max_symbols:
                growing = _extend(growing, log_probs, symbol, bases)
            if model.joint.monotonic:  # the token has used up the frame, so no blank follows it
                ended.append(growing)
                break
        running = frames > t
        pairs = zip(_merge(ended, size), beam, strict=True)
        beam = _Beam(*(torch.where(running.view(-1, *[1] * (new.dim() - 1)), new, old) for new, old in pairs))
        history.append((beam.parent, beam.tokens))

    rows, slot = torch.arange(batch, device=device), slots[:, 0]
    emitted = slots.new_empty(batch, max_frames, max_symbols)
    for t, (parent, tokens) in reversed(list(enumerate(history))):
        emitted[:, t], slot = tokens[rows, slot], parent[rows, slot]
    return [row[row != BLANK].tolist() for row in emitted.flatten(1).cpu()], beam.score[:, 0].tolist()
