"""The sum over paths with dense matrices of logarithms in float64, for checking the kernels."""

import torch
from torch import Tensor

from asr.ops.lfmmi.graph import Graph

_LOG_ZERO = -1e30  # -inf would give autograd NaN


def log_likelihood(outputs: Tensor, graph: Graph, leak: float = 0.0) -> Tensor:
    """Return the log of the sum over paths for one utterance's outputs (T, pdfs). Its gradient is the posteriors."""
    weight, alpha, final = (
        torch.from_numpy(x).double().clamp(min=_LOG_ZERO) for x in (graph.weight, graph.initial, graph.final)
    )
    restart = (leak * torch.from_numpy(graph.occupancy())).log().clamp(min=_LOG_ZERO)
    enters = torch.where(torch.arange(graph.states)[:, None] == torch.from_numpy(graph.target), 0, _LOG_ZERO)
    source = torch.from_numpy(graph.source)
    pdf = torch.from_numpy(graph.pdf)

    def leaked(alpha: Tensor) -> Tensor:
        return torch.logaddexp(alpha, restart + alpha.logsumexp(0))

    for frame in outputs.double():
        alpha = (enters + leaked(alpha)[source] + weight + frame[pdf]).logsumexp(1)
    return (leaked(alpha) + final).logsumexp(0)
