"""The transducer loss, with CTC on the encoder to help it find the alignment."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from asr.criteria import Loss
from asr.criteria.ctc import CtcOptions
from asr.data.batch import Batch, Padded
from asr.errors import SettingError, check_choice, check_range
from asr.models.ctc import CtcLogits
from asr.models.transducer import Transducer
from asr.ops import k2_backend
from asr.ops.transfer import to_device

_ADDITIVE_WEIGHT = 0.5  # as in icefall


@dataclass(frozen=True)
class TransducerLoss(CtcOptions):
    """The loss of an RNN-T, or of a TDT if the model has durations, plus a CTC loss on the encoder's output.

    Attributes:
        ctc_weight: The weight of the CTC term, with its regularisers. With 0, the model has no CTC head.
        ctc_units: What the CTC head predicts: the transducer's `tokens`, or `phones` from the corpus's lexicon.
        ramp: The transducer loss's weight rises from 0 to 1 over this fraction of training, while CTC finds the
            alignment. With 0, the weight is 1 from the start.
        prune_range: With `backend=k2`, the loss is pruned to this many labels in each frame. If null, it is exact.
        sigma: A TDT's loss takes this from the log-probability of every step, which favours long durations.
    """

    ctc_weight: float = 1.0
    ctc_units: str = "tokens"
    ramp: float = 0.0
    prune_range: int | None = None
    sigma: float = 0.02

    family: ClassVar[str] = "transducer"
    unalignable_reason: ClassVar[str] = (
        "had too few frames for their transcript, so a loss left them out. Use longer units or a lower "
        "model.subsampling (encoder.subsampling under model=transducer)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("ctc_weight", self.ctc_weight, 0)
        check_choice("ctc_units", self.ctc_units, "tokens", "phones")
        check_range("ramp", self.ramp, 0, 1)
        check_range("prune_range", self.prune_range, 2)
        check_range("sigma", self.sigma, 0, 1)
        for name in "intermediate_weight", "consistency_weight":
            if getattr(self, name) and not self.has_second_head:
                raise SettingError(name, getattr(self, name), "0 while loss.ctc_weight=0, which leaves no CTC head")

    @property
    def has_second_head(self) -> bool:
        """Whether the model needs a CTC head."""
        return self.ctc_weight > 0

    def ramps(self, progress: float) -> dict[str, float]:
        """Return, by name, the values that follow the fraction of training that is done."""
        ramps = super().ramps(progress)
        if self.ramp:
            ramps["the transducer loss's weight (loss.ramp)"] = self._transducer_weight(progress)
        return ramps

    def _transducer_weight(self, progress: float) -> float:
        return min(1.0, progress / self.ramp) if self.ramp else 1.0

    def _lattice_losses(
        self, model: Transducer, enc: Tensor, pred: Tensor, targets: Tensor, frames: Tensor, labels: Tensor
    ) -> Tensor:
        """Return each utterance's negative log-likelihood. Every transcript must fit its frames."""
        return model.joint(enc, pred, targets, frames, labels, self.sigma)

    def transducer_losses(
        self, model: Transducer, enc: Tensor, frames: Tensor, tokens: Padded
    ) -> tuple[Tensor, Tensor]:
        """Return each utterance's loss, and whether its transcript fits its frames. If it does not, the loss is 0."""
        needed = model.joint.fewest_frames(tokens.lengths)
        labels = tokens.lengths.where(frames >= needed, 0)
        pred = model.predictor(model.predictor.contexts(tokens.values))
        losses = self._lattice_losses(model, enc, pred, tokens.values, frames.clamp(min=1), labels)
        # The lengths are on the device already, so computing this again there saves a copy.
        fits = to_device(frames, enc.device) >= model.joint.fewest_frames(to_device(tokens.lengths, enc.device))
        return losses.where(fits, 0), fits

    def _encode(self, model: Transducer, features: Padded) -> tuple[Tensor, Tensor, CtcLogits | None]:
        if self.intermediate_weight:
            return model.encode_with_middle(features.values, features.lengths)
        enc, frames, ctc_logits = model.encode(features.values, features.lengths)
        return enc, frames, None if ctc_logits is None else CtcLogits(ctc_logits)

    def __call__(self, model: Transducer, batch: Batch, progress: float) -> Loss:
        enc, frames, ctc_logits = self._encode(model, batch.inputs)
        losses, fits = self.transducer_losses(model, enc, frames, batch.tokens)
        parts = {"transducer": losses.sum()}
        total = parts["transducer"] * self._transducer_weight(progress)
        if ctc_logits is not None and batch.ctc_targets is not None:
            ctc = self.ctc_term(ctc_logits, frames, batch.ctc_targets, progress)
            parts |= ctc.parts
            fits = fits & ~ctc.unalignable
            total = total + self.ctc_weight * ctc.total
        return Loss(total, int(frames.sum()), parts, ~fits)


class AdditiveJoint(nn.Module):
    """The cheap joint network by which k2 decides what to prune. It serves training only.

    Args:
        width: The width of the encoder's and the predictor's outputs.
        classes: The number of tokens, blank included.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.from_encoder = nn.Linear(width, classes)
        self.from_predictor = nn.Linear(width, classes)

    def forward(self, enc: Tensor, pred: Tensor) -> tuple[Tensor, Tensor]:
        return self.from_encoder(enc), self.from_predictor(pred)


class K2TransducerLoss(TransducerLoss):
    """The same loss computed by k2, which can also prune it."""

    def _lattice_losses(
        self, model: Transducer, enc: Tensor, pred: Tensor, targets: Tensor, frames: Tensor, labels: Tensor
    ) -> Tensor:
        def joint(summed: Tensor) -> Tensor:
            return model.joint.output(F.dropout(summed.relu(), model.joint.dropout, model.training))

        adapter = k2_backend.load("transducer")
        arguments = (enc, pred, joint, targets, frames, labels, model.joint.monotonic)
        if not self.prune_range:
            return adapter.full_loss(*arguments)
        logits = model.get_submodule("additive_joint")(enc, pred)
        pruned, additive = adapter.pruned_loss(*arguments, *logits, self.prune_range)
        return pruned + _ADDITIVE_WEIGHT * additive
