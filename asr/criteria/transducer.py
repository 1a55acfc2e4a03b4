"""The transducer loss, with CTC on the encoder to help it find the alignment."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from asr.criteria import Loss
from asr.data.batch import Batch, Padded
from asr.errors import check_choice, check_range
from asr.models.transducer import Transducer
from asr.ops import ctc_loss, k2_backend
from asr.ops.transfer import to_device

_ADDITIVE_WEIGHT = 0.5  # as in icefall


@dataclass(frozen=True)
class TransducerLoss:
    ctc_weight: float = 1.0
    ctc_units: str = "tokens"  # or "phones", from the corpus's lexicon
    ramp: float = 0.0  # share of training over which the transducer's weight rises to 1, while CTC aligns
    prune_range: int | None = None  # with backend=k2: the labels in each frame that its pruned loss keeps

    family: ClassVar[str] = "transducer"
    unalignable_reason: ClassVar[str] = (
        "had too few frames for their transcript, so a loss left them out. Use longer units or a lower "
        "model.subsampling"
    )

    def __post_init__(self) -> None:
        check_range("ctc_weight", self.ctc_weight, 0)
        check_choice("ctc_units", self.ctc_units, "tokens", "phones")
        check_range("ramp", self.ramp, 0, 1)
        check_range("prune_range", self.prune_range, 2)

    @property
    def has_second_head(self) -> bool:
        return self.ctc_weight > 0

    def _lattice_losses(
        self, model: Transducer, enc: Tensor, pred: Tensor, targets: Tensor, frames: Tensor, labels: Tensor
    ) -> Tensor:
        return model.joint(enc, pred, targets, frames, labels)

    def transducer_losses(
        self, model: Transducer, enc: Tensor, frames: Tensor, tokens: Padded
    ) -> tuple[Tensor, Tensor]:
        """Each utterance's loss, and whether its transcript fits its frames; if not, the loss is 0."""
        fits = frames >= (tokens.lengths.clamp(min=1) if model.joint.monotonic else 1)
        pred = model.predictor(model.predictor.contexts(tokens.values))
        losses = self._lattice_losses(model, enc, pred, tokens.values, frames.clamp(min=1), tokens.lengths * fits)
        fits = to_device(fits, enc.device)
        return losses * fits, fits

    def __call__(self, model: Transducer, batch: Batch, progress: float) -> Loss:
        enc, frames, ctc_logits = model.encode(batch.inputs.values, batch.inputs.lengths)
        losses, fits = self.transducer_losses(model, enc, frames, batch.tokens)
        parts = {"transducer": losses.sum()}
        total = parts["transducer"] * (min(1.0, progress / self.ramp) if self.ramp else 1.0)
        if ctc_logits is not None and batch.ctc_targets is not None:
            losses, ctc_fits = ctc_loss(ctc_logits, batch.ctc_targets.values, frames, batch.ctc_targets.lengths)
            parts["ctc"], fits = losses.sum(), fits & ctc_fits
            total = total + self.ctc_weight * parts["ctc"]
        return Loss(total, int(frames.sum()), parts, ~fits)


class AdditiveJoint(nn.Module):
    """The cheap joint by which k2 decides what to prune. It serves training only."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.from_encoder, self.from_predictor = nn.Linear(width, classes), nn.Linear(width, classes)

    def forward(self, enc: Tensor, pred: Tensor) -> tuple[Tensor, Tensor]:
        return self.from_encoder(enc), self.from_predictor(pred)


class K2TransducerLoss(TransducerLoss):
    def _lattice_losses(
        self, model: Transducer, enc: Tensor, pred: Tensor, targets: Tensor, frames: Tensor, labels: Tensor
    ) -> Tensor:
        def joint(summed: Tensor) -> Tensor:
            return model.joint.output(F.dropout(summed.relu(), model.joint.dropout, model.training))

        adapter = k2_backend.load("transducer")
        arguments = enc, pred, joint, targets, frames, labels, model.joint.monotonic
        if not self.prune_range:
            return adapter.full_loss(*arguments)
        logits = model.get_submodule("additive_joint")(enc, pred)
        pruned, additive = adapter.pruned_loss(*arguments, *logits, self.prune_range)
        return pruned + _ADDITIVE_WEIGHT * additive
