"""The transducer loss, with CTC on the encoder to help it find the alignment."""

from dataclasses import dataclass

from torch import Tensor

from asr.criteria import Loss
from asr.data.batch import Batch, Padded
from asr.errors import check_choice, check_range
from asr.models.transducer import Transducer
from asr.ops import ctc_loss
from asr.ops.transfer import to_device


@dataclass(frozen=True)
class TransducerLoss:
    ctc_weight: float = 1.0
    ctc_units: str = "tokens"  # or "phones", from the corpus's lexicon
    ramp: float = 0.0  # share of training over which the transducer's weight rises to 1, while CTC aligns

    def __post_init__(self) -> None:
        check_range("ctc_weight", self.ctc_weight, 0)
        check_choice("ctc_units", self.ctc_units, "tokens", "phones")
        check_range("ramp", self.ramp, 0, 1)

    def transducer_losses(
        self, model: Transducer, enc: Tensor, frames: Tensor, tokens: Padded
    ) -> tuple[Tensor, Tensor]:
        """Each utterance's loss, and whether its transcript fits its frames; if not, the loss is 0."""
        fits = frames >= (tokens.lengths.clamp(min=1) if model.joint.monotonic else 1)
        pred = model.predictor(model.predictor.contexts(tokens.values))
        losses = model.joint(enc, pred, tokens.values, frames.clamp(min=1), tokens.lengths * fits)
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
