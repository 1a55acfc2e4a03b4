"""Sums of squares over parameters that are split over ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from asr.errors import UserError
from asr.ops.transfer import to_device
from asr.parallel import shards


@dataclass(frozen=True)
class Sharding:
    """How an optimizer's parameters are split over ranks.

    Attributes:
        group: The process group that holds the whole model between its ranks.
        weights: For each tensor, one divided by the number of ranks that hold the same elements as this rank. The
            shape is (tensors, 1).
    """

    group: Any
    weights: Tensor

    @classmethod
    def of(cls, params: Sequence[Any]) -> "Sharding | None":
        """Return the parameters' sharding, or None without DTensors. A plain tensor counts as replicated."""
        meshes = [param.device_mesh for param in params if shards.is_distributed(param)]
        if not meshes:
            return None
        widest = max(meshes, key=lambda mesh: mesh.size())
        members = set(widest.mesh.flatten().tolist())
        if widest.ndim == 1 and all(members.issuperset(mesh.mesh.flatten().tolist()) for mesh in meshes):
            group = widest.get_group()
        elif widest.size() == dist.get_world_size() or any(mesh != widest for mesh in meshes):
            group = dist.group.WORLD
        else:
            raise UserError("a device mesh of several dimensions must span all ranks for the optimizer's norms")
        weights = [[shards.pieces(param) / dist.get_world_size(group)] for param in params]
        return cls(group, torch.tensor(weights, dtype=torch.float64, device=params[0].device))

    def total(self, sums: Tensor, owners: Tensor, wanted: Tensor) -> Tensor:
        """Add up the rows of `sums` by tensor and over all ranks, and return the totals of the `wanted` tensors.

        `owners` holds the number of the tensor that each row belongs to. This takes one collective, in which each
        element of the model counts once.
        """
        table = sums.new_zeros(len(self.weights), sums.shape[1]).index_add_(0, owners, sums).mul_(self.weights)
        dist.all_reduce(table, group=self.group)
        return table.index_select(0, wanted)

    def total_of(self, sums: Tensor, numbers: list[int]) -> Tensor:
        """Add up over all ranks `sums`, which has one row for each of the tensors with these `numbers`."""
        owners = to_device(torch.tensor(numbers, dtype=torch.int64), sums.device)
        return self.total(sums, owners, owners)


def check_elementwise(name: str, trial: Callable[[Tensor, Sequence[Tensor]], Tensor]) -> None:
    """Raise `UserError` unless a rule updates each element by itself, and so takes the same step on shards.

    `trial` returns a weight after one step for each of some gradients. It is tried on a matrix and on a corner of it.
    """
    weight, *gradients = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))
    corner = trial(weight[:2, :2].clone(), [gradient[:2, :2].clone() for gradient in gradients])
    if not torch.allclose(trial(weight, gradients)[:2, :2], corner, rtol=1e-4, atol=1e-6):
        raise UserError(
            f"{name} does not treat each element by itself, so on a shard it would take another step than on the "
            "whole tensor. Use parallel=ddp, which shards nothing."
        )
