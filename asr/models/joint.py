"""The joint network of a transducer, which scores tokens and, in a token-and-duration transducer (TDT), durations."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from asr.errors import SettingError
from asr.ops import joint_rnnt_loss, joint_tdt_loss
from asr.text.units import BLANK

_LONGEST_DURATION = 64  # beam search holds a score for each frame that a hypothesis can reach in one step


class Joint(nn.Module):
    """The joint network: it adds the encoder's and the predictor's outputs, and applies a ReLU and an affine layer.

    Args:
        width: The width of both inputs.
        classes: The number of tokens, blank included.
        dropout: The probability of dropout after the ReLU.
        monotonic: Whether a frame emits at most one token. In a TDT, the durations decide that.
        durations: The frames that a TDT can move on by. Each has an output, after the tokens'. An RNN-T has none.
    """

    def __init__(
        self, width: int, classes: int, dropout: float, monotonic: bool, durations: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self.classes = classes
        self.dropout = dropout
        self.durations = tuple(durations)
        self.monotonic = is_monotonic(monotonic, durations)
        self.output = nn.Linear(width, classes + len(durations))
        vars(self.output)["used_without_calling"] = True  # for natural gradient: the loss takes its weight directly

    def favour_blank(self, probability: float) -> None:
        """Set the bias of a new network so that blank has about this probability."""
        odds = probability / (1 - probability)
        nn.init.constant_(self.output.bias[BLANK], math.log(odds * (self.classes - 1)))

    def tokens_per_frame(self, max_symbols: int) -> int:
        """Return the largest number of tokens that a search may emit in one frame."""
        return 1 if self.monotonic else max_symbols

    def fewest_frames(self, labels: Tensor) -> Tensor:
        """Return the number of frames that the loss needs for transcripts with these numbers of tokens."""
        if not self.monotonic:
            return labels.new_ones(labels.shape)
        return labels + 1 if self.durations else labels.clamp(min=1)  # a TDT's path ends with a blank

    def logits(self, enc: Tensor, pred: Tensor) -> Tensor:
        """Return the score of each token, and then of each duration, for inputs that broadcast together."""
        return self.output((enc + pred).relu())

    def forward(
        self, enc: Tensor, pred: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, sigma: float = 0.0
    ) -> Tensor:
        """Return each utterance's loss. This is `forward` because sharded weights are whole only inside that call."""
        dropout = self.dropout if self.training else 0.0
        tensors = enc, pred, self.output.weight, self.output.bias, targets, frames, labels
        if self.durations:
            return joint_tdt_loss(*tensors, self.durations, sigma=sigma, dropout=dropout)
        return joint_rnnt_loss(*tensors, dropout=dropout, monotonic=self.monotonic)


def is_monotonic(monotonic: bool, durations: Sequence[int]) -> bool:
    """Return whether a frame emits at most one token, given a head's settings of these names."""
    return 0 not in durations if durations else monotonic


def check_durations(durations: Sequence[int]) -> None:
    """Raise `SettingError` unless there are no durations, or they let a path end on any frame."""
    in_order = list(durations) == sorted(set(durations))
    if durations and not (in_order and 1 in durations and durations[0] >= 0 and durations[-1] <= _LONGEST_DURATION):
        expected = f"[], or rising numbers from 0 to {_LONGEST_DURATION} that include 1, such as [0,1,2,3,4]"
        raise SettingError("durations", list(durations), expected)
