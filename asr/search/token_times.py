"""When a transducer emits each token of a transcript, and how sure of it it is."""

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
    """For one utterance's `enc` (T, H): each token's frame on the best path, and the probability, summed over all
    paths, that it is the next token after those before it."""
    targets = torch.tensor(tokens, dtype=torch.int64, device=enc.device)
    pred = model.predictor(model.predictor.contexts(targets[None]))[0]
    wanted = torch.tensor([[BLANK, token] for token in (*tokens, BLANK)], device=enc.device)
    rows = max(1, _VALUES_AT_ONCE // (len(wanted) * max(model.joint.output.weight.shape)))
    arcs = [
        model.joint.logits(part[:, None], pred).log_softmax(2).gather(2, wanted.expand(len(part), -1, -1))
        for part in enc.split(rows)
    ]
    return _walk(torch.cat(arcs).double().cpu().numpy(), int(model.joint.monotonic))


@numba.njit(cache=True, nogil=True)
def _walk(arcs: NDArray, step: int) -> tuple[NDArray, NDArray]:
    """`arcs` (T, U + 1, 2) are the log-probabilities of blank and of the next token, which takes `step` frames."""
    frames, count = len(arcs), arcs.shape[1] - 1
    total, best = np.full((frames + 1, count + 1), -np.inf), np.full((frames + 1, count + 1), -np.inf)
    total[0, 0] = best[0, 0] = 0.0
    by_token, prefix = np.zeros((frames + 1, count + 1), np.bool_), np.full(count + 1, -np.inf)
    prefix[0] = 0.0
    for t in range(frames):
        for u in range(count + 1):
            if u < count:
                prefix[u + 1] = np.logaddexp(prefix[u + 1], total[t, u] + arcs[t, u, 1])
            for kind in range(2 if u < count else 1):
                later = t + (step if kind else 1)
                total[later, u + kind] = np.logaddexp(total[later, u + kind], total[t, u] + arcs[t, u, kind])
                if best[t, u] + arcs[t, u, kind] > best[later, u + kind]:
                    best[later, u + kind], by_token[later, u + kind] = best[t, u] + arcs[t, u, kind], kind == 1
    places, t = np.zeros(count, np.int64), frames
    for u in range(count, 0, -1):
        while t and not by_token[t, u]:
            t -= 1
        places[u - 1] = t = max(0, t - step)
    return places, np.minimum(1.0, np.exp(prefix[1:] - prefix[:-1]))
