"""The CTC loss, with intermediate CTC (Lee and Watanabe, 2021) and CR-CTC (Yao et al., 2024)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.criteria import Loss
from asr.data.batch import Batch, Padded
from asr.errors import check_fields, check_range
from asr.models.ctc import CtcLogits, CtcModel
from asr.models.layers import frame_mask
from asr.ops import ctc_loss
from asr.ops.transfer import to_device


@dataclass(frozen=True, kw_only=True)
class CtcOptions:
    """The regularisers that any loss with a CTC term can have.

    Attributes:
        intermediate_weight: Intermediate CTC: this share of the CTC term comes from the encoder's middle layer, which
            the same head reads. 0.3 is usual.
        consistency_weight: CR-CTC: the model reads two copies of each utterance with different masks, and the
            divergence between their CTC posteriors is added to the CTC term with this weight. 0.2 is usual. Any
            value above 0 doubles the time and the memory of a step.
        consistency_ramp: That weight rises from 0 over this fraction of training.
    """

    intermediate_weight: float = 0.0
    consistency_weight: float = 0.0
    consistency_ramp: float = 0.1

    def __post_init__(self) -> None:
        check_range("intermediate_weight", self.intermediate_weight, 0, 1, below=True)
        check_fields(self, "consistency_weight", 0)
        check_range("consistency_ramp", self.consistency_ramp, 0, 1)

    @property
    def takes_two_copies(self) -> bool:
        """Whether the second half of each batch must repeat the first, with other masks."""
        return self.consistency_weight > 0

    def ramps(self, progress: float) -> dict[str, float]:
        """Return, by name, the values that follow the fraction of training that is done."""
        if not (self.consistency_weight and self.consistency_ramp):
            return {}
        return {"the weight of CR-CTC (loss.consistency_ramp)": self._consistency_weight_at(progress)}

    def _consistency_weight_at(self, progress: float) -> float:
        share = min(1.0, progress / self.consistency_ramp) if self.consistency_ramp else 1.0
        return share * self.consistency_weight

    def ctc_term(self, logits: CtcLogits, frames: Tensor, targets: Padded, progress: float) -> Loss:
        """Return the CTC loss together with its regularisers."""
        losses, fits = ctc_losses(logits.last, frames, targets)
        parts = {"ctc": losses.sum()}
        total = parts["ctc"]
        if logits.middle is not None:
            middle_losses, _ = ctc_losses(logits.middle, frames, targets)
            parts["intermediate_ctc"] = middle_losses.sum()
            total = total.lerp(parts["intermediate_ctc"], self.intermediate_weight)
        if self.takes_two_copies:
            parts["consistency"] = _divergence_between_copies(logits.last, frames)
            total = total + self._consistency_weight_at(progress) * parts["consistency"]
        return Loss(total, int(frames.sum()), parts, ~fits)


@dataclass(frozen=True)
class CtcLoss(CtcOptions):
    """The CTC loss on the tokens of `units`."""

    family: ClassVar[str] = "ctc"
    unalignable_reason: ClassVar[str] = (
        "had too few frames for their transcript, so the loss left them out. Use longer units or a lower "
        "encoder.subsampling"
    )

    def __call__(self, model: CtcModel, batch: Batch, progress: float) -> Loss:
        features = batch.inputs
        if self.intermediate_weight:
            logits, frames = model.forward_with_middle(features.values, features.lengths)
        else:
            last, frames = model(features.values, features.lengths)
            logits = CtcLogits(last)
        return self.ctc_term(logits, frames, batch.tokens, progress)


def ctc_losses(logits: Tensor, frames: Tensor, targets: Padded) -> tuple[Tensor, Tensor]:
    """Return each utterance's loss, and whether it has frames that its transcript fits. If not, the loss is 0."""
    losses, fits = ctc_loss(logits, targets.values, frames.clamp(min=1), targets.lengths)
    fits = fits & (to_device(frames, logits.device) > 0)
    return losses.where(fits, 0), fits


def _divergence_between_copies(logits: Tensor, frames: Tensor) -> Tensor:
    """Sum, over the real frames of both copies, the KL divergence from the other copy's posteriors as fixed targets."""
    log_probs = logits.log_softmax(2, dtype=torch.promote_types(logits.dtype, torch.float32))
    of_other_copy = log_probs.detach().roll(len(logits) // 2, 0)
    by_frame = F.kl_div(log_probs, of_other_copy, reduction="none", log_target=True).sum(2, keepdim=True)
    return (by_frame * frame_mask(frames, by_frame)).sum()
