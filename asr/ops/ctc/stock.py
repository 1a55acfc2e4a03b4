"""torch's own CTC loss, which is also the reference for the Triton kernel."""

import torch.nn.functional as F
from torch import Tensor


def loss(log_probs: Tensor, targets: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
    padded = F.pad(targets, (0, 1))  # torch refuses targets without columns
    return F.ctc_loss(log_probs.transpose(0, 1), padded, frames, labels, reduction="none")
