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
    arcs = [
        model.joint.logits(part[:, None], pred).log_softmax(2).gather(2, wanted.expand(len(part), -1, -1))
        for part in enc.split(rows)
    ]
    frames_per_token = 1 if model.joint.monotonic else 0
    return _viterbi_and_forward(torch.cat(arcs).double().cpu().numpy(), frames_per_token)


@numba.njit(cache=True, nogil=True)
def _viterbi_and_forward(arcs: NDArray, frames_per_token: int) -> tuple[NDArray, NDArray]:
    """Run the Viterbi and the forward algorithm over a transducer's lattice, for `align_tokens`.

    `arcs` (T, U + 1, 2) holds the log-probabilities of blank and of the next token.
    """
    frames = len(arcs)
    count = arcs.shape[1] - 1
    total = np.full((frames + 1, count + 1), -np.inf)
    total[0, 0] = 0.0
    best = total.copy()
    reached_by_token = np.zeros((frames + 1, count + 1), np.bool_)
    prefix = np.full(count + 1, -np.inf)  # the log-probability that a transcript starts with the first u tokens
    prefix[0] = 0.0
    for t in range(frames):
        for u in range(count + 1):
            if u < count:
                prefix[u + 1] = np.logaddexp(prefix[u + 1], total[t, u] + arcs[t, u, 1])
            for tokens in range(2 if u < count else 1):  # blank emits 0 tokens
                later = t + (frames_per_token if tokens else 1)
                total[later, u + tokens] = np.logaddexp(total[later, u + tokens], total[t, u] + arcs[t, u, tokens])
                if best[t, u] + arcs[t, u, tokens] > best[later, u + tokens]:
                    best[later, u + tokens] = best[t, u] + arcs[t, u, tokens]
                    reached_by_token[later, u + tokens] = tokens == 1
    token_frames = np.zeros(count, np.int64)
    t = frames
    for u in range(count, 0, -1):
        while t and not reached_by_token[t, u]:
            t -= 1
        t = max(0, t - frames_per_token)
        token_frames[u - 1] = t
    return token_frames, np.minimum(1.0, np.exp(prefix[1:] - prefix[:-1]))
