"""An exponential moving average of a model."""

import copy

import torch
from torch import Tensor, nn


def _floats(model: nn.Module) -> list[Tensor]:
    """The tensors themselves, not views of them: cuDNN's recurrent layers move their weights in memory."""
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]


class MovingAverage:
    """Averages weights and normalisation statistics alike."""

    def __init__(self, source: nn.Module, decay: float, warmup: bool = True) -> None:
        self._warmup = warmup
        self.model, self._decay = copy.deepcopy(source).requires_grad_(False).eval(), decay
        self._averages, self._sources = _floats(self.model), _floats(source)

    @torch.no_grad()
    def update(self, step: int) -> None:
        # A short memory at first, or the random initial weights would dominate a short run.
        decay = min(self._decay, step / (step + 9)) if self._warmup else self._decay
        torch._foreach_lerp_(self._averages, self._sources, 1 - decay)
