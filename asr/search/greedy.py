"""Greedy search that loops over labels. As in sherpa-onnx, <unk> counts as blank."""

import torch
from torch import Tensor

from asr.models.transducer import Transducer
from asr.ops.transfer import to_device
from asr.text.units import BLANK, UNKNOWN

_WINDOW = 8  # frames that a round scores at once, to find the next one that emits
_ROUNDS_PER_CHECK = 16  # on a GPU, where asking whether all are done waits for the device


@torch.no_grad()
def greedy_search(
    model: Transducer,
    enc: Tensor,
    frames: Tensor,
    max_symbols: int = 1,
    blank_penalty: float = 0.0,
    max_tokens: int | None = None,
) -> list[list[int]]:
    """Each utterance's tokens. Its search ends at the first frame that begins with more than `max_tokens`.

    In one round every utterance moves to its own next token, so the predictor runs about once for each
    token of the longest transcript.
    """
    (batch, max_frames, _), device = enc.shape, enc.device
    if not max_frames:
        return [[] for _ in range(batch)]
    max_symbols = model.joint.tokens_per_frame(max_symbols)
    rows, window = torch.arange(batch, device=device)[:, None], torch.arange(_WINDOW, device=device)
    end = to_device(frames, device).long()
    frame, in_frame, total = (torch.zeros_like(end) for _ in range(3))
    state = model.predictor.start(batch, device)
    emitted = []
    while True:
        for _ in range(1 if device.type == "cpu" else _ROUNDS_PER_CHECK):
            ahead = frame[:, None] + window
            pred = model.predictor.output(state)[:, None]
            logits = model.joint.logits(enc[rows, ahead.clamp(max=max_frames - 1)], pred)
            logits[..., BLANK] -= blank_penalty
            best = logits.argmax(2)
            emits = (best > UNKNOWN) & (ahead < end[:, None])
            skipped = torch.where(emits, window, _WINDOW).amin(1)
            found = skipped < _WINDOW
            token = best.gather(1, (skipped % _WINDOW)[:, None])[:, 0] * found
            emitted.append(token)
            state = torch.where(found.view(-1, *[1] * (state.dim() - 1)), model.predictor.advance(state, token), state)
            frame = frame + skipped
            if max_tokens is not None:
                total = total + found
                end = torch.where(found & (total > max_tokens), frame + 1, end)
            in_frame = in_frame * (skipped == 0) + found
            frame, in_frame = frame + in_frame // max_symbols, in_frame % max_symbols
        if (frame >= end).all().cpu():
            return [row[row != BLANK].tolist() for row in torch.stack(emitted, 1).cpu()]
