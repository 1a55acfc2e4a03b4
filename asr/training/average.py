"""An exponential moving average of a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asr.models.frozen import copy_sharing_frozen, frozen_names
from asr.parallel import shards


class _Sharded(NamedTuple):
    source: Tensor
    average: Tensor  # of this rank's shard
    whole: Tensor


class MovingAverage:
    """Averages weights and normalisation statistics alike. Each rank averages its own shards of `source`.

    Frozen parameters are their own average, so they cost neither memory nor time.

    Args:
        source: The model that is being trained.
        decay: The weight of the old average in each update.
        warmup: Whether early steps use a lower decay.
        whole: An unsharded copy of `source`, in which the average is gathered. Without it, `source` is copied.
    """

    def __init__(self, source: nn.Module, decay: float, warmup: bool = True, whole: nn.Module | None = None) -> None:
        self._decay = decay
        self._warmup = warmup
        self._frozen = frozen_names(source)
        self._sources = self._averaged(source)
        self._whole = (copy_sharing_frozen(source) if whole is None else whole).requires_grad_(False).eval()
        self._averages = [
            shards.local(tensor).detach().clone() if shards.is_distributed(tensor) else unsharded
            for tensor, unsharded in zip(self._sources, self._averaged(self._whole), strict=True)
        ]

    @property
    def model(self) -> nn.Module:
        """The averaged model, whole. All ranks must ask for it together."""
        for source, average, whole in self._sharded():
            whole.copy_(shards.whole(shards.from_part(average, source)))
        return self._whole

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._whole.load_state_dict(state)
        for source, average, whole in self._sharded():
            average.copy_(shards.own_part(whole, source))

    @torch.no_grad()
    def update(self, step: int, skipped: Tensor | None = None) -> None:
        """Move the average towards the source, unless the boolean `skipped` is true."""
        # A short memory at first, or the random initial weights would dominate a short run.
        decay = min(self._decay, step / (step + 9)) if self._warmup else self._decay
        fraction: Any = 1 - decay
        if skipped is not None:
            fraction = torch.full_like(skipped, fraction, dtype=torch.float32).masked_fill_(skipped, 0)
        changes = torch._foreach_sub(list(map(shards.local, self._sources)), self._averages)
        torch._foreach_mul_(changes, fraction)
        torch._foreach_add_(self._averages, changes)

    def _sharded(self) -> list[_Sharded]:
        every = map(_Sharded, self._sources, self._averages, self._averaged(self._whole))
        return [each for each in every if shards.is_distributed(each.source)]

    def _averaged(self, model: nn.Module) -> list[Tensor]:
        # The tensors themselves, not views of them, since cuDNN's recurrent layers move their weights in memory.
        named = (*model.named_parameters(), *model.named_buffers())
        return [tensor for name, tensor in named if tensor.is_floating_point() and name not in self._frozen]
