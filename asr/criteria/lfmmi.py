"""Flat-start LF-MMI (Hadian et al., 2018), with Kaldi's three regularisers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.criteria import Loss
from asr.data.batch import Batch
from asr.errors import UserError, check_fields, check_range
from asr.models.chain import ChainModel
from asr.models.layers import frame_mask
from asr.ops import k2_backend, lfmmi
from asr.ops.lfmmi import Graph, GraphBatch, PathSum

OUTPUT_LIMIT = 30.0  # outputs are clamped to ± this, and the square of their excess is penalised
_EXCESS_WEIGHT = 0.01


@dataclass(frozen=True)
class LfmmiLoss:
    """Lattice-free MMI from a flat start, with Kaldi's leaky HMM, output penalty and cross-entropy regulariser.

    Attributes:
        leak: Kaldi's leaky-HMM coefficient: the weight with which a denominator path may jump to any state.
        output_l2: The weight of half the sum of the squared outputs.
        xent_weight: The weight of the cross-entropy between a second head and the numerator's posteriors. With 0,
            the model has no such head.
        k2_beam: With `backend=k2`, paths whose log-likelihood is this far below the best one's are left out.
        k2_max_arcs: With `backend=k2`, a batch is computed in parts whose lattices have at most this many arcs, which
            bounds the memory and does not change the result. An utterance that needs more on its own is refused.
            If null, the limit is 50 million, and an utterance that needs more is a part of its own.
    """

    leak: float = 0.1
    output_l2: float = 5e-5
    xent_weight: float = 0.1
    k2_beam: float = 20.0
    k2_max_arcs: int | None = None

    family: ClassVar[str] = "chain"

    def __post_init__(self) -> None:
        check_fields(self, "leak output_l2 xent_weight", 0)
        check_range("k2_beam", self.k2_beam, 0, above=True)
        check_range("k2_max_arcs", self.k2_max_arcs, 1, 2**31 - 1)

    @property
    def has_second_head(self) -> bool:
        """Whether the model needs a cross-entropy head."""
        return self.xent_weight > 0


class _SumOfSquares(torch.autograd.Function):
    """Sums the squares of x (B, T, pdfs) with a weight (B, T, 1) for each frame, and makes no copy of x to do so."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights)
        return (torch.linalg.vector_norm(x, dim=2, keepdim=True).square() * weights).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, weights = ctx.saved_tensors
        return x * (2 * grad * weights), None


@dataclass(frozen=True)
class LfmmiCriterion:
    """Computes the LF-MMI loss of a chain model.

    Attributes:
        settings: The weights of the regularisers.
        denominator: The graph of all phone sequences, weighted by the phone LM.
    """

    settings: LfmmiLoss
    denominator: Graph

    unalignable_reason: ClassVar[str] = (
        "had too few frames for their transcript, or phones that the phone LM has not seen, so the loss left them "
        "out. Check their transcripts, or lower augment.speed"
    )

    def path_sums(self, outputs: Tensor, frames: Tensor, numerators: GraphBatch) -> tuple[PathSum, PathSum]:
        """Return the sums over the paths of each transcript, and over all paths."""
        return (
            lfmmi.numerator(outputs, frames, numerators),
            lfmmi.denominator(outputs, frames, self.denominator, self.settings.leak),
        )

    def mmi_losses(self, outputs: Tensor, frames: Tensor, numerators: GraphBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return each utterance's loss, whether its transcript has a path, and the numerator's posteriors.

        The loss of an utterance without a path is 0.
        """
        clamped = F.hardtanh(outputs, -OUTPUT_LIMIT, OUTPUT_LIMIT)  # its backward pass is cheaper than clamp's
        numerator, denominator = self.path_sums(clamped, frames, numerators)
        fits = numerator.log_likelihood != -torch.inf
        losses = torch.where(fits, denominator.log_likelihood - numerator.log_likelihood, 0)
        return losses, fits, numerator.posteriors

    def __call__(self, model: ChainModel, batch: Batch, progress: float) -> Loss:
        outputs, frames, xent_logits = model(batch.inputs.values, batch.inputs.lengths, progress)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        losses, fits, posteriors = self.mmi_losses(outputs, frames, batch.numerators)
        counted = frame_mask(frames, outputs).where(fits[:, None, None], 0)
        parts = {
            "lfmmi": losses.sum(),
            "output_l2": _SumOfSquares.apply(outputs, counted) / 2,
            "excess": _SumOfSquares.apply(F.softshrink(outputs, OUTPUT_LIMIT), counted),
        }
        total = parts["lfmmi"] + self.settings.output_l2 * parts["output_l2"] + _EXCESS_WEIGHT * parts["excess"]
        if xent_logits is not None:
            parts["xent"] = -(posteriors * xent_logits.log_softmax(2, dtype=outputs.dtype)).sum()
            total = total + self.settings.xent_weight * parts["xent"]
        return Loss(total, int(frames.sum()), parts, ~fits)


class K2LfmmiCriterion(LfmmiCriterion):
    """The same loss, with the sums over paths computed by k2."""

    @cached_property
    def _leaky_denominator(self) -> object:
        return self.denominator.with_leak(self.settings.leak).to_k2()

    def arc_budget(self, utterance_id: str, frames: int) -> int:
        """Return the most denominator arcs that k2 holds at a time, given the longest utterance's output frames.

        Raise `UserError` if that utterance is over a limit.
        """
        with self._refusing_large_lattices(f"the utterance {utterance_id}"):
            return k2_backend.load("graphs").budget_for(self._leaky_denominator, frames, self.settings.k2_max_arcs)

    @contextmanager
    def _refusing_large_lattices(self, subject: str) -> Iterator[None]:
        try:
            yield
        except k2_backend.load("graphs").TooLarge as error:
            cure = "Use backend=native, which makes no lattice, or lower train.max_seconds or lang.phone_order."
            if error.budget_needed:
                cure = (
                    f"That is over loss.k2_max_arcs={self.settings.k2_max_arcs}: raise it to {error.budget_needed} "
                    f"if the memory allows. Or: {cure}"
                )
            raise UserError(f"backend=k2 cannot take {subject}: {error}. {cure}") from None

    def path_sums(self, outputs: Tensor, frames: Tensor, numerators: GraphBatch) -> tuple[PathSum, PathSum]:
        def sum_over(fsas: list[object]) -> PathSum:
            with self._refusing_large_lattices("an utterance"):
                found = k2_backend.load("graphs").path_sums(
                    outputs, frames.clamp(min=1), fsas, self.settings.k2_beam, self.settings.k2_max_arcs
                )
            return lfmmi.path_sum(outputs, *found)

        numerator = sum_over([graph.to_k2() for graph in numerators.graphs])
        denominator = sum_over([self._leaky_denominator])
        return numerator, denominator
