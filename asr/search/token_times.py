"""Finds when a transducer emits each token of a transcript, and with what confidence."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.models.transducer import Transducer
from asr.text.units import BLANK

_VALUES_AT_ONCE = 2**21


@torch.no_grad()
def align_tokens(model: Transducer, enc: Tensor, tokens: list[int]) -> tuple[NDArray, NDArray]:
    """Align tokens with one utterance's encoder output `enc` (T, H), and return their frames and confidences.

    A token's frame is the one on the best path. Its confidence is its probability given the tokens before it, summed
    over all paths.
    """
    targets = torch.tensor(tokens, dtype=torch.int64, device=enc.device)
    pred = model.predictor(model.predictor.contexts(targets[None]))[0]
    wanted = torch.tensor([[BLANK, token] for token in (*tokens, BLANK)], device=enc.device)
    rows = max(1, _VALUES_AT_ONCE // (len(wanted) * max(model.joint.output.weight.shape)))
    classes = model.joint.classes
    token_scores = []
    duration_scores = []
    for part in enc.split(rows):
        logits = model.joint.logits(part[:, None], pred)
        token_scores.append(logits[..., :classes].log_softmax(2).gather(2, wanted.expand(len(part), -1, -1)))
        duration_scores.append(logits[..., classes:].log_softmax(2))
    scores = torch.cat(token_scores)
    if model.joint.durations:
        kinds = [(0, frames) for frames in model.joint.durations if frames]
        kinds += [(1, frames) for frames in model.joint.durations]
        durations = torch.cat(duration_scores)
        blank_arcs = scores[..., :1] + durations[..., int(not model.joint.monotonic) :]
        scores = torch.cat([blank_arcs, scores[..., 1:] + durations], 2)
    else:
        kinds = [(0, 1), (1, int(model.joint.monotonic))]
    return _viterbi_and_forward(scores.double().cpu().numpy(), np.array(kinds))


@numba.njit(cache=True, nogil=True)
def _viterbi_and_forward(arcs: NDArray, kinds: NDArray) -> tuple[NDArray, NDArray]:
    """Run the Viterbi and the forward algorithm over a transducer's lattice, for `align_tokens`.

    `arcs` (T, U + 1, K) holds the log-probability of each kind of arc, and `kinds` (K, 2) the tokens and the frames
    that each kind moves on by. As in the searches, the last arc may pass the end.
    """
    frames = len(arcs)
    count = arcs.shape[1] - 1
    total = np.full((frames + 1, count + 1), -np.inf)
    total[0, 0] = 0.0
    best = total.copy()
    previous_frame = np.zeros((frames + 1, count + 1), np.int32)
    reached_by_token = np.zeros((frames + 1, count + 1), np.bool_)
    prefix = np.full(count + 1, -np.inf)  # the log-probability that a transcript starts with the first u tokens
    prefix[0] = 0.0
    for t in range(frames):
        for u in range(count + 1):
            for kind in range(len(kinds)):
                next_u = u + kinds[kind, 0]
                next_t = min(t + kinds[kind, 1], frames)
                if next_u > count:
                    continue
                arc = arcs[t, u, kind]
                if next_u > u:
                    prefix[next_u] = np.logaddexp(prefix[next_u], total[t, u] + arc)
                total[next_t, next_u] = np.logaddexp(total[next_t, next_u], total[t, u] + arc)
                if best[t, u] + arc > best[next_t, next_u]:
                    best[next_t, next_u] = best[t, u] + arc
                    previous_frame[next_t, next_u] = t
                    reached_by_token[next_t, next_u] = next_u > u
    token_frames = np.zeros(count, np.int64)
    t = frames
    for u in range(count, 0, -1):
        while t and not reached_by_token[t, u]:
            t = previous_frame[t, u]
        t = previous_frame[t, u]
        token_frames[u - 1] = t
    return token_frames, np.minimum(1.0, np.exp(prefix[1:] - prefix[:-1]))
