"""Greedy search that loops over labels, for an RNN-T or a TDT."""

from collections.abc import Callable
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

    found: Tensor  # whether it emits a token
    token: Tensor  # BLANK if it does not
    frame: Tensor  # the frame that emits the token
    next_frame: Tensor
    in_frame: Tensor  # tokens that `next_frame` has emitted
    logits: Tensor  # of the tokens, in each frame that the round has scored
    place: Tensor  # of the emitting frame among those

    def confidence(self) -> Tensor:
        """Return the token's share of the probability of all tokens but blank."""
        logits = self.logits.take_along_dim(self.place[..., None], 1)
        return logits[:, 0, BLANK + 1 :].softmax(1).amax(1)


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
        self._frames = 0
        frame, end, in_frame, total = torch.zeros(4, batch, dtype=torch.int64, device=device)
        utterance = torch.arange(batch, device=device)
        self._saved = _Cursor(utterance, frame, end, in_frame, total, model.predictor.start(batch, device).clone())

    def advance(self, enc: Tensor, frames: Tensor) -> list[list[Emission]]:
        def record(step: _Step) -> list[Tensor]:
            return [step.token, step.frame, step.confidence().double()]

        emissions = []
        for values in self._search(enc, frames, record, saves_state=True):
            rounds = zip(values[::3], values[1::3], values[2::3], strict=True)
            emitting = [each for each in rounds if each[0] != BLANK]
            emissions.append([Emission(int(token), self._frames + int(at), share) for token, at, share in emitting])
        self._frames += enc.shape[1]
        self._saved.frame.sub_(enc.shape[1]).clamp_(min=0)  # a TDT may have jumped into the next chunk
        return emissions

    def whole(self, enc: Tensor, frames: Tensor) -> list[list[int]]:
        # Frames, confidences and the saved state would take a quarter of a small model's time.
        rounds = self._search(enc, frames, lambda step: [step.token], saves_state=False)
        return [[token for token in tokens if token != BLANK] for tokens in rounds]

    def best(self, ended: bool) -> list[list[Emission]]:
        return [[] for _ in range(len(self._saved.utterance))]

    @torch.no_grad()
    def _search(
        self, enc: Tensor, frames: Tensor, record: Callable[[_Step], list[Tensor]], saves_state: bool
    ) -> list[list]:
        """Search a chunk, and return for each utterance the values that `record` takes from each of its rounds."""
        batch, max_frames, _ = enc.shape
        end = to_device(frames, enc.device).long()
        if self._max_tokens is not None:
            end = end.masked_fill(self._saved.total > self._max_tokens, 0)
        at = self._saved._replace(end=end)
        take_step = self._tdt_step if self._model.joint.durations else self._rnnt_step
        recorded: list[list] = [[] for _ in range(batch)]
        while max_frames and len(at.utterance):
            columns = []
            for _ in range(_ROUNDS_PER_FETCH.get(enc.device.type, 1)):
                step = take_step(enc, at)
                at = self._moved(at, step)
                columns += record(step)
            fetched = torch.stack([at.end - at.frame, at.utterance, *columns], 1).cpu()
            for _, utterance, *values in fetched.tolist():
                recorded[int(utterance)] += values
            running = fetched[:, 0] > 0
            if not running.all():
                if saves_state:
                    self._save(at)
                rows = to_device(running.nonzero()[:, 0], enc.device)
                at = _Cursor(*(field[rows] for field in at))
        return recorded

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
        found = skipped < _WINDOW
        place = (skipped % _WINDOW)[:, None]
        token = torch.where(found, best.gather(1, place)[:, 0], BLANK)
        frame = torch.minimum(at.frame + skipped, at.end)
        return _Step(found, token, frame, frame, torch.where(skipped == 0, at.in_frame, 0) + found, logits, place)

    def _tdt_step(self, enc: Tensor, at: _Cursor) -> _Step:
        """Take each utterance's best token and best duration. A blank moves on by at least one frame."""
        logits = self._logits(enc, at, at.frame[:, None])
        of_tokens, of_durations = logits.tensor_split([self._model.joint.classes], 2)
        best = of_tokens[:, 0].argmax(1)
        running = at.frame < at.end
        found = (best > self._last_silent_token) & running
        duration = torch.maximum(self._durations[of_durations[:, 0].argmax(1)], ~found) * running
        in_frame = torch.where(duration == 0, at.in_frame + found, 0)
        place = torch.zeros_like(best)[:, None]
        return _Step(found, torch.where(found, best, BLANK), at.frame, at.frame + duration, in_frame, of_tokens, place)

    def _moved(self, at: _Cursor, step: _Step) -> _Cursor:
        advanced = self._model.predictor.advance(at.state, step.token)
        state = torch.where(step.found.view(-1, *[1] * (at.state.dim() - 1)), advanced, at.state)
        total = at.total + step.found
        end = at.end
        if self._max_tokens is not None:
            end = torch.where(step.found & (total > self._max_tokens), step.frame + 1, end)
        # A frame that has emitted `max_symbols` tokens is left.
        frame = step.next_frame + step.in_frame // self._max_symbols
        return _Cursor(at.utterance, frame, end, step.in_frame % self._max_symbols, total, state)

    def _save(self, at: _Cursor) -> None:
        """Keep what the next chunk needs, before the utterances that are done are dropped from the cursor."""
        self._saved.frame[at.utterance] = at.frame
        self._saved.total[at.utterance] = at.total
        self._saved.state[at.utterance] = at.state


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
