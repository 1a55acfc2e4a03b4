"""Greedy search that loops over labels. As in sherpa-onnx, <unk> counts as blank."""

from typing import NamedTuple

import torch
from torch import Tensor

from asr.models.transducer import Transducer
from asr.ops.transfer import to_device
from asr.text.units import BLANK, UNKNOWN

_WINDOW = 8  # frames that a round scores at once, to find the next one that emits
_ROUNDS_PER_FETCH = {"cpu": 2, "cuda": 16}  # a fetch waits for the GPU, and drops the utterances that are done


class _Cursor(NamedTuple):
    """Where the search stands in each utterance that is still running."""

    utterance: Tensor
    frame: Tensor
    end: Tensor
    in_frame: Tensor  # tokens that this frame has emitted
    total: Tensor  # tokens that the utterance has emitted
    state: Tensor  # the predictor's


def _round(
    model: Transducer, enc: Tensor, at: _Cursor, max_symbols: int, blank_penalty: float, max_tokens: int | None
) -> tuple[_Cursor, Tensor]:
    """Move each utterance past its next token, and return those tokens.

    An utterance with no token within the window moves past the whole window, and its token is BLANK.
    """
    window = torch.arange(_WINDOW, device=enc.device)
    ahead = at.frame[:, None] + window
    frames = enc[at.utterance[:, None], ahead.clamp(max=enc.shape[1] - 1)]
    logits = model.joint.logits(frames, model.predictor.output(at.state)[:, None])
    logits[..., BLANK].sub_(blank_penalty)
    best = logits.argmax(2)
    skipped = torch.where((best > UNKNOWN) & (ahead < at.end[:, None]), window, _WINDOW).amin(1)
    found = skipped < _WINDOW
    token = torch.where(found, best.gather(1, (skipped % _WINDOW)[:, None])[:, 0], BLANK)
    state = torch.where(found.view(-1, *[1] * (at.state.dim() - 1)), model.predictor.advance(at.state, token), at.state)
    emitted = found.long()
    frame = at.frame + skipped
    in_frame = torch.where(skipped == 0, at.in_frame, 0) + emitted
    total = at.total + emitted
    end = at.end if max_tokens is None else torch.where(found & (total > max_tokens), frame + 1, at.end)
    # A frame that has emitted `max_symbols` tokens is left.
    return _Cursor(at.utterance, frame + in_frame // max_symbols, end, in_frame % max_symbols, total, state), token


@torch.no_grad()
def greedy_search(
    model: Transducer,
    enc: Tensor,
    frames: Tensor,
    max_symbols: int = 1,
    blank_penalty: float = 0.0,
    max_tokens: int | None = None,
) -> list[list[int]]:
    """Return each utterance's tokens. Its search ends at the first frame that begins with more than `max_tokens`.

    In one round every utterance moves to its own next token, so the predictor runs about once for each token of the
    longest transcript.
    """
    batch, max_frames, _ = enc.shape
    device = enc.device
    max_symbols = model.joint.tokens_per_frame(max_symbols)
    end = to_device(frames, device).long()
    zeros = torch.zeros_like(end)
    at = _Cursor(torch.arange(batch, device=device), zeros, end, zeros, zeros, model.predictor.start(batch, device))
    transcripts: list[list[int]] = [[] for _ in range(batch)]
    while max_frames and len(at.utterance):
        emitted = []
        for _ in range(_ROUNDS_PER_FETCH.get(device.type, 1)):
            at, token = _round(model, enc, at, max_symbols, blank_penalty, max_tokens)
            emitted.append(token)
        fetched = torch.stack([at.end - at.frame, at.utterance, *emitted], 1).cpu()
        for utterance, *tokens in fetched[:, 1:].tolist():
            transcripts[utterance] += [token for token in tokens if token != BLANK]
        running = fetched[:, 0] > 0
        if not running.all():
            rows = to_device(running.nonzero()[:, 0], device)
            at = _Cursor(*(field[rows] for field in at))
    return transcripts
