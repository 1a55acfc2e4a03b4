"""The `kernels` section of a run's settings."""

from dataclasses import dataclass

from asr.errors import check_choice, check_range
from asr.ops.kernels import AUTO, CHOICES, OPS


@dataclass(frozen=True)
class KernelSettings:
    """Who computes each op: our `fused` kernels, stock `torch`, or whichever `auto` finds to be right and faster.

    Attributes:
        default: The choice for every op that has none of its own. `kernels=NAME` sets it.
        joint_rnnt: The choice for the transducer's joint network and its loss.
        joint_tdt: The choice for the joint network and the loss of a token-and-duration transducer (TDT).
        lfmmi_numerator: The choice for LF-MMI's sum over the paths of the transcript.
        lfmmi_denominator: The choice for LF-MMI's sum over all paths.
        lstm: The choice for the LSTM layers. Stock torch uses cuDNN.
        ctc: The choice for the CTC loss.
        norm_block: The choice for batch normalisation with its ReLU, dropout and bypass.
        resample: The choice for the resampling that perturbs the speed of training audio.
        edit_distance: The choice for the edit distance behind WER and CER.
        optimizer: The choice for the step of Adam, LAMB and SGD with max-change.
        trial_seconds: The time that `auto` allows one op's trial on a GPU, compiling included. After that, the fused
            kernel counts as hanging, and stock torch computes the op.
    """

    default: str = AUTO
    joint_rnnt: str | None = None
    joint_tdt: str | None = None
    lfmmi_numerator: str | None = None
    lfmmi_denominator: str | None = None
    lstm: str | None = None
    ctc: str | None = None
    norm_block: str | None = None
    resample: str | None = None
    edit_distance: str | None = None
    optimizer: str | None = None
    trial_seconds: float = 180.0

    def __post_init__(self) -> None:
        check_choice("default", self.default, *CHOICES)
        check_range("trial_seconds", self.trial_seconds, 1, 86400)
        for op, choice in self.by_op().items():
            check_choice(op, choice, *CHOICES)

    def by_op(self) -> dict[str, str]:
        """Return what is asked for each op: "auto", "fused" or "torch"."""
        return {op: getattr(self, op) or self.default for op in OPS}
