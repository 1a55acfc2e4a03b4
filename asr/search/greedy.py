"""Greedy search by sherpa-onnx's rules: <unk> counts as blank."""

import torch
from torch import Tensor

from asr.models.transducer import Transducer
from asr.ops.transfer import to_device
from asr.text.units import BLANK, UNKNOWN


@torch.no_grad()
def greedy_search(
    model: Transducer, enc: Tensor, frames: Tensor, max_symbols: int = 1, blank_penalty: float = 0.0
) -> list[list[int]]:
    """Waits for the device once, to fetch the result."""
    batch, max_frames, _ = enc.shape
    frames = to_device(frames, enc.device)
    context = model.predictor.start_context(batch, enc.device)
    emitted = context.new_full((batch, max_frames, max_symbols), BLANK)
    for t in range(max_frames):
        emitting = frames > t
        for symbol in range(1 if model.joint.monotonic else max_symbols):
            logits = model.joint.logits(enc[:, t], model.predictor(context))
            logits[:, BLANK] -= blank_penalty
            token = logits.argmax(1)
            emitting = emitting & (token != BLANK) & (token != UNKNOWN)
            emitted[:, t, symbol] = token.masked_fill(~emitting, BLANK)
            context = torch.where(emitting[:, None], torch.cat([context[:, 1:], token[:, None]], 1), context)
    return [row[row != BLANK].tolist() for row in emitted.flatten(1).cpu()]
