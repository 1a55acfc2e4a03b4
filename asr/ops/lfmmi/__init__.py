"""The two sums over paths that make up LF-MMI.

Each takes a network's `outputs` (B, T, pdfs) as log-likelihoods, and each utterance's number of real `frames` (B). Each
returns a `PathSum`. Nothing waits for a GPU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr.errors import check_range
from asr.ops import kernels
from asr.ops._checks import check_lengths, nan_unless_valid
from asr.ops.lfmmi.graph import Graph, GraphBatch
from asr.ops.transfer import to_device

__all__ = ["Graph", "GraphBatch", "PathSum", "denominator", "numerator"]


class PathSum(NamedTuple):
    """The sum over the paths through a graph, for each utterance.

    Attributes:
        log_likelihood: The logarithm of the sum, of shape (B), with a gradient. It is -inf where no path fits the
            frames, and the gradient and the posteriors are then 0.
        posteriors: The probability of each pdf in each frame, of shape (B, T, pdfs), without a gradient.
    """

    log_likelihood: Tensor
    posteriors: Tensor


class _WithGradient(torch.autograd.Function):
    """Makes `total` a function of `outputs`, with the posteriors as its gradient."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, total: Tensor, posteriors: Tensor) -> Tensor:
        ctx.save_for_backward(posteriors)
        return total.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad[:, None, None], None, None


def path_sum(outputs: Tensor, total: Tensor, posteriors: Tensor) -> PathSum:
    """Return a back end's results as a `PathSum` whose gradient flows back to `outputs`."""
    return PathSum(_WithGradient.apply(outputs, total, posteriors), posteriors)


def denominator(outputs: Tensor, frames: Tensor, graph: Graph, leak: float = 0.0) -> PathSum:
    """Sum over the paths of one large graph, which all utterances share.

    With `leak`, before each frame and after the last, every state gains `leak` × its `graph.occupancy()` × the sum
    of all states. The sums are of probabilities, rescaled at every frame, so a frame's outputs should lie within 60
    of each other. A path that falls behind the others by a factor of 1e30 is dropped; in float64, and in the
    fused kernel for a CPU, that factor is 1e250.
    """
    check_range("leak", leak, 0)
    return _run("denominator", outputs, frames, graph.pdfs, (graph, leak), graph=graph, leak=leak)


def numerator(outputs: Tensor, frames: Tensor, graphs: GraphBatch | Sequence[Graph]) -> PathSum:
    """Sum over the paths of a small graph for each utterance. The sums are of logarithms, so no path is dropped."""
    batch = graphs if isinstance(graphs, GraphBatch) else GraphBatch.of(graphs)
    if len(batch.graphs) != len(outputs):
        raise ValueError(f"there are {len(batch.graphs)} graphs for {len(outputs)} utterances")
    return _run("numerator", outputs, frames, batch.pdfs, (batch.to(outputs.device),), graphs=batch.graphs)


def _run(name: str, outputs: Tensor, frames: Tensor, pdfs: int, arguments: tuple[Any, ...], **sizes: Any) -> PathSum:
    """Check the inputs, and call the chosen body's function `name`, which is "numerator" or "denominator"."""
    if outputs.dim() != 3 or outputs.shape[2] < max(1, pdfs):
        raise ValueError(f"expected outputs (B, T, at least {max(1, pdfs)} pdfs); got {tuple(outputs.shape)}")
    batch, max_frames, columns = outputs.shape
    device = outputs.device
    checked = check_lengths("frames", frames, batch, 0, max_frames)
    wide = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    body = kernels.body(f"lfmmi_{name}", __name__, device, batch=batch, frames=max_frames, pdfs=columns, **sizes)
    with torch.cuda.device_of(outputs), torch.autocast(device.type, enabled=False):
        total, posteriors = getattr(body, name)(
            wide.detach().contiguous(), to_device(checked.values, device), *arguments
        )
    return path_sum(wide, nan_unless_valid(total.to(wide.dtype), checked), posteriors)
