"""The numerator in stock torch: a loop over frames for all utterances and both directions, in float64 logarithms."""

import torch
from torch import Tensor

from asr.ops.lfmmi.graph import GraphBatch

_CHUNK_ELEMENTS = 2**22  # arcs × frames whose posteriors are computed at once


def numerator(outputs: Tensor, frames: Tensor, batch: GraphBatch) -> tuple[Tensor, Tensor]:
    count, max_frames, _ = outputs.shape
    neighbour, pdf, weight, ends = batch.tables
    degree, states = neighbour.shape[2:]
    neighbour, pdf = (table.flatten(2).long() for table in (neighbour, pdf))  # (2, B, degree × states)
    weight = weight.flatten(2).double()
    times = torch.arange(max_frames + 1, device=outputs.device)
    real = times[:-1] < frames[:, None]
    outputs = outputs.masked_fill(~real[..., None], 0)

    # Step k of the backward direction is k frames before the utterance's own end.
    frame_of_step = (frames[:, None] - 1 - times[:-1]).clamp(min=0)
    reversed_outputs = outputs.gather(1, frame_of_step[..., None].expand_as(outputs))
    both_outputs = torch.stack([outputs, reversed_outputs])
    scores = weight.new_empty(max_frames + 1, 2, count, states)
    scores[0] = ends
    for step in range(max_frames):
        through = scores[step].gather(2, neighbour).add_(weight).add_(both_outputs[:, :, step].gather(2, pdf))
        torch.logsumexp(through.view(2, count, degree, states), 2, out=scores[step + 1])

    alpha, reversed_beta = scores.permute(1, 2, 0, 3)  # (B, T + 1, states)
    totals = (alpha.gather(1, frames[:, None, None].expand(-1, 1, states))[:, 0] + ends[1]).logsumexp(1)
    counted = real & (totals != -torch.inf)[:, None]
    posteriors = torch.zeros_like(outputs)
    chunk = max(1, _CHUNK_ELEMENTS // max(1, count * degree * states))
    for first in range(0, max_frames, chunk):
        part = slice(first, min(first + chunk, max_frames))
        sources, pdfs = (table[0, :, None].expand(-1, part.stop - first, -1) for table in (neighbour, pdf))
        through = alpha[:, part].gather(2, sources).add_(weight[0, :, None]).add_(outputs[:, part].gather(2, pdfs))
        after = reversed_beta.gather(1, frame_of_step[:, part, None].expand(-1, -1, states)) - totals[:, None, None]
        shares = (through.unflatten(2, (degree, states)) + after[:, :, None]).flatten(2).exp_()
        posteriors[:, part].scatter_add_(2, pdfs, shares.where(counted[:, part, None], 0).to(outputs.dtype))
    return totals, posteriors
