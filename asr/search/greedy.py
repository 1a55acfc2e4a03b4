"""Greedy search that loops over labels, for an RNN-T or a TDT."""

from typing import NamedTuple

import torch
from torch import Tensor

from asr.models.transducer import Transducer
from asr.ops.transfer import to_device
from asr.search.emissions import ChunkSearch, Emission
from asr.text.units import BLANK, UNKNOWN

_WINDOW = 8  # frames that a round of an RNN-T scores at once, to find the next one that emits
_ROUNDS_PER_FETCH = {"cpu": 2, "cuda": 16}  # a fetch waits for the GPU, and drops the utterances that are done


class _Cursor(NamedTuple):
    """Where the search stands in each utterance. Frames are counted from the start of the chunk."""

    utterance: Tensor
    frame: Tensor
    end: Tensor
    in_frame: Tensor  # tokens that this frame has emitted
    total: Tensor  # tokens that the utterance has emitted
    state: Tensor  # the predictor's


class _Step(NamedTuple):
    """What one round chose for each utterance."""

    token: Tensor  # BLANK if it emits none
    frame: Tensor  # the frame that emits the token
    duration: Tensor | int  # the frames to move on by from there
    logits: Tensor  # of the tokens, in that frame


class GreedySearch(ChunkSearch):
    """Takes the best token at each step.

    In one round every utterance moves to its own next token, so the predictor runs about once for each token of the
    longest transcript. An utterance's search ends at the first frame that begins with more than `max_tokens`.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Transducer,
        batch: int,
        device: torch.device,
        max_symbols: int = 1,
        blank_penalty: float = 0.0,
        max_tokens: int | None = None,
    ) -> None:
        self._model = model
        self._max_symbols = model.joint.tokens_per_frame(max_symbols)
        self._blank_penalty = blank_penalty
        self._max_tokens = max_tokens
        self._last_silent_token = BLANK if model.emits_unknown else UNKNOWN
        self._window = torch.arange(_WINDOW, device=device)
        self._durations = to_device(torch.tensor(model.joint.durations, dtype=torch.int64), device)
        self._frames_before = 0
        frame, end, in_frame, total = torch.zeros(4, batch, dtype=torch.int64, device=device)
        utterance = torch.arange(batch, device=device)
        self._saved = _Cursor(utterance, frame, end, in_frame, total, model.predictor.start(batch, device).clone())

    @torch.no_grad()
    def advance(self, enc: Tensor, frames: Tensor) -> list[list[Emission]]:
        batch, max_frames, _ = enc.shape
        end = to_device(frames, enc.device).long()
        if self._max_tokens is not None:
            end = end.masked_fill(self._saved.total > self._max_tokens, 0)
        at = self._saved._replace(end=end)
        emissions: list[list[Emission]] = [[] for _ in range(batch)]
        while max_frames and len(at.utterance):
            columns = []
            for _ in range(_ROUNDS_PER_FETCH.get(enc.device.type, 1)):
                step = self._tdt_step(enc, at) if self._model.joint.durations else self._rnnt_step(enc, at)
                at = self._moved(at, step)
                columns += [step.token, step.frame, step.logits[:, BLANK + 1 :].softmax(1).amax(1).double()]
            fetched = torch.stack([at.end - at.frame, at.utterance, *columns], 1).cpu()
            for _, utterance, *values in fetched.tolist():
                emissions[int(utterance)] += self._emissions(values)
            running = fetched[:, 0] > 0
            if not running.all():
                at = self._without_finished(at, running)
        self._frames_before += max_frames
        self._saved.frame.sub_(max_frames).clamp_(min=0)  # a TDT may have jumped into the next chunk
        return emissions

    def best(self, ended: bool) -> list[list[Emission]]:
        return [[] for _ in range(len(self._saved.utterance))]

    def _logits(self, enc: Tensor, at: _Cursor, frames: Tensor) -> Tensor:
        """Return the joint network's output (B, N, outputs) for the `frames` (B, N) of each utterance."""
        chosen = enc[at.utterance[:, None], frames.clamp(max=enc.shape[1] - 1)]
        logits = self._model.joint.logits(chosen, self._model.predictor.output(at.state)[:, None])
        if self._blank_penalty:
            logits[..., BLANK].sub_(self._blank_penalty)
        return logits

    def _rnnt_step(self, enc: Tensor, at: _Cursor) -> _Step:
        """Find each utterance's next token. One that has none within the window moves past the whole window."""
        ahead = at.frame[:, None] + self._window
        logits = self._logits(enc, at, ahead)
        best = logits.argmax(2)
        emits = (best > self._last_silent_token) & (ahead < at.end[:, None])
        skipped = torch.where(emits, self._window, _WINDOW).amin(1)
        chosen = (torch.arange(len(best), device=enc.device), skipped % _WINDOW)
        token = torch.where(skipped < _WINDOW, best[chosen], BLANK)
        return _Step(token, torch.minimum(at.frame + skipped, at.end), 0, logits[chosen])

    def _tdt_step(self, enc: Tensor, at: _Cursor) -> _Step:
        """Take each utterance's best token and best duration. A blank moves on by at least one frame."""
        classes = self._model.joint.classes
        logits = self._logits(enc, at, at.frame[:, None])[:, 0]
        best = logits[:, :classes].argmax(1)
        running = at.frame < at.end
        emits = best > self._last_silent_token
        duration = torch.maximum(self._durations[logits[:, classes:].argmax(1)], ~emits)
        return _Step(torch.where(emits & running, best, BLANK), at.frame, duration * running, logits[:, :classes])

    def _moved(self, at: _Cursor, step: _Step) -> _Cursor:
        found = step.token != BLANK
        advanced = self._model.predictor.advance(at.state, step.token)
        state = torch.where(found.view(-1, *[1] * (at.state.dim() - 1)), advanced, at.state)
        frame = step.frame + step.duration
        in_frame = (torch.where(step.frame == at.frame, at.in_frame, 0) + found) * (frame == step.frame)
        total = at.total + found
        end = at.end
        if self._max_tokens is not None:
            end = torch.where(found & (total > self._max_tokens), step.frame + 1, end)
        # A frame that has emitted `max_symbols` tokens is left.
        frame = frame + in_frame // self._max_symbols
        return _Cursor(at.utterance, frame, end, in_frame % self._max_symbols, total, state)

    def _emissions(self, values: list[float]) -> list[Emission]:
        """Return the tokens among the fetched values, which are a token, a frame and a confidence for each round."""
        rounds = zip(values[::3], values[1::3], values[2::3], strict=True)
        before = self._frames_before
        return [Emission(int(token), before + int(frame), chance) for token, frame, chance in rounds if token != BLANK]

    def _without_finished(self, at: _Cursor, running: Tensor) -> _Cursor:
        """Save what the next chunk needs, and return the cursor of the utterances that are still `running`."""
        self._saved.frame[at.utterance] = at.frame
        self._saved.total[at.utterance] = at.total
        self._saved.state[at.utterance] = at.state
        rows = to_device(running.nonzero()[:, 0], at.frame.device)
        return _Cursor(*(field[rows] for field in at))


def greedy_search(
    model: Transducer,
    enc: Tensor,
    frames: Tensor,
    max_symbols: int = 1,
    blank_penalty: float = 0.0,
    max_tokens: int | None = None,
) -> list[list[int]]:
    """Return the tokens that `GreedySearch` finds in whole utterances."""
    return GreedySearch(model, len(enc), enc.device, max_symbols, blank_penalty, max_tokens).whole(enc, frames)
