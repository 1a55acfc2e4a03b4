"""Frame-synchronous beam search. Paths that spell the same tokens add up, as they do in the loss."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from asr.models.transducer import Transducer
from asr.ops.transfer import to_device
from asr.search.emissions import ChunkSearch, Emission
from asr.search.hypotheses import Beam, FrameStep
from asr.search.rnnt_step import RnntStep
from asr.search.scorers import NumberedContexts, Scorer
from asr.search.tdt_step import TdtStep
from asr.text.units import BLANK

# Two hypotheses that differ in one old word can stay in the beam for ever. So once in this many frames, the search
# drops those that had already parted from the best one the time before.
_HORIZON = 1024


class BeamSearch(ChunkSearch):
    """Keeps the best `size` hypotheses of each utterance. A token is final once they all share it.

    `scorers` has a scorer for each utterance, or none. They run on the CPU. Without them, the search waits for the
    device only at the end of a chunk.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Transducer,
        batch: int,
        device: torch.device,
        size: int = 4,
        max_symbols: int = 1,
        blank_penalty: float = 0.0,
        scorers: Sequence[Scorer] = (),
    ) -> None:
        max_symbols = model.joint.tokens_per_frame(max_symbols)
        self._contexts = NumberedContexts(scorers) if scorers else None
        step_class = TdtStep if model.joint.durations else RnntStep
        self._step: FrameStep = step_class(model, device, max_symbols, blank_penalty, self._contexts)
        self._slots = torch.arange(size, device=device).expand(batch, size)
        self._no_tokens = self._slots.new_full((batch, size, max_symbols), BLANK)
        starts = self._contexts.starts if self._contexts else [0] * batch
        empty = Beam(
            score=torch.where(self._slots == 0, 0.0, -torch.inf),
            state=model.predictor.start(batch * size, device).unflatten(0, (batch, size)),
            hashes=self._slots.new_zeros(batch, size, 2),
            parent=self._slots,
            tokens=self._no_tokens,
            confidences=self._no_tokens.float(),
            context=to_device(torch.tensor(starts, dtype=torch.int64), device)[:, None].expand(batch, size),
        )
        self._beam: Beam = self._step.first(empty)
        self._frames = 0
        self._ancestor = self._slots  # the slot that each hypothesis descends from, as of the last `_narrow`
        self._score_offset = torch.zeros(batch, dtype=torch.float64, device=device)
        self._open_tokens: list[list[list[Emission]]] = [[[] for _ in range(size)] for _ in range(batch)]

    @torch.no_grad()
    def advance(self, enc: Tensor, frames: Tensor) -> list[list[Emission]]:
        shortest = min(frames.tolist(), default=0)
        frames = to_device(frames, enc.device)
        history = []
        for t in range(enc.shape[1]):
            if self._frames and self._frames % _HORIZON == 0:
                self._narrow(frames > t)
            running = frames > t if t >= shortest else None
            before = replace(self._beam, parent=self._slots, tokens=self._no_tokens)
            after = self._step(enc[:, t], before, running)
            self._beam = after if running is None else after.where(running, before)
            self._ancestor = self._ancestor.gather(1, self._beam.parent)
            self._frames += 1
            history.append((self._beam.parent, self._beam.tokens, self._beam.confidences))
        if history:
            self._trace_back(*(torch.stack(column).cpu().numpy() for column in zip(*history, strict=True)))
        if self._contexts:
            self._beam = replace(self._beam, context=self._contexts.keep_only(self._beam.context))
        filled = (self._beam.score.isfinite() | (self._slots == 0)).tolist()
        return [_take_shared(paths, used) for paths, used in zip(self._open_tokens, filled, strict=True)]

    def best(self, ended: bool) -> list[list[Emission]]:
        slots = self._scores(ended).argmax(1).tolist()
        return [list(paths[slot]) for paths, slot in zip(self._open_tokens, slots, strict=True)]

    def final_scores(self) -> list[float]:
        """Return the log-probability of each utterance's best tokens, plus what its scorer adds, if it ends here."""
        return list((self._scores(ended=True).amax(1) + self._score_offset).tolist())

    def _scores(self, ended: bool) -> Tensor:
        if ended and self._contexts:
            return self._beam.score + self._contexts.endings(self._beam.context)
        return self._beam.score

    def _narrow(self, running: Tensor) -> None:
        """Drop the hypotheses whose ancestor is not the best one's, and keep the scores small enough for float32."""
        score = self._beam.score
        offset = torch.where(running, score[:, 0], 0)
        parted = running[:, None] & (self._ancestor != self._ancestor[:, :1])
        self._beam = replace(self._beam, score=(score - offset[:, None]).masked_fill(parted, -torch.inf))
        self._score_offset += offset
        self._ancestor = self._slots

    def _trace_back(self, parents: np.ndarray, tokens: np.ndarray, confidences: np.ndarray) -> None:
        """Bring each hypothesis's open tokens up to date. The arguments are the beam's fields at each new frame."""
        count, batch, size = parents.shape
        rows = np.arange(batch)[:, None]
        slots = np.broadcast_to(np.arange(size), (batch, size))
        route = np.empty_like(parents)
        for t in reversed(range(count)):
            route[t] = slots
            slots = parents[t][rows, slots]
        earlier = zip(self._open_tokens, slots.tolist(), strict=True)
        self._open_tokens = [[list(paths[slot]) for slot in origins] for paths, origins in earlier]
        tokens = np.take_along_axis(tokens, route[..., None], 2)
        confidences = np.take_along_axis(confidences, route[..., None], 2)
        emitted = np.nonzero(tokens != BLANK)
        columns = (*emitted[:3], tokens[emitted], confidences[emitted])
        for t, utterance, slot, token, confidence in zip(*(column.tolist() for column in columns), strict=True):
            self._open_tokens[utterance][slot].append(Emission(token, self._frames - count + t, confidence))


def _take_shared(paths: list[list[Emission]], used: list[bool]) -> list[Emission]:
    """Remove the tokens that all the `used` paths begin with, and return them."""
    columns = zip(*(path for path, is_used in zip(paths, used, strict=True) if is_used), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    for path, is_used in zip(paths, used, strict=True):
        del path[: len(shared) if is_used else None]
    return shared


def beam_search(
    model: Transducer,
    enc: Tensor,
    frames: Tensor,
    size: int = 4,
    max_symbols: int = 1,
    blank_penalty: float = 0.0,
    fusion: Scorer | None = None,
) -> tuple[list[list[int]], list[float]]:
    """Return each whole utterance's best tokens, and their log-probability plus the score that `fusion` adds."""
    scorers = [fusion] * len(enc) if fusion else []
    search = BeamSearch(model, len(enc), enc.device, size, max_symbols, blank_penalty, scorers)
    return search.whole(enc, frames), search.final_scores()
