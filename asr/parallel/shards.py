"""Converts between DTensors, this rank's shards of them, and whole tensors. Plain tensors pass through unchanged."""

import math
from typing import Any

import torch
from torch import Tensor


def is_distributed(tensor: object) -> bool:
    """Return whether this is a DTensor, without importing that class, which a single process never needs."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "placements")


def pieces(tensor: Any) -> int:
    """Return the number of different shards that the ranks hold of the tensor."""
    if not is_distributed(tensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


@torch.no_grad()
def local(tensor: Any) -> Tensor:
    """Return this rank's shard itself, not a copy of it."""
    return _waited_for(tensor.to_local()) if is_distributed(tensor) else tensor


@torch.no_grad()
def placed_like(tensor: Any, param: Any) -> Tensor:
    """Return a gradient sharded as its parameter is. Until then it may be a sum whose terms lie on several ranks."""
    if is_distributed(tensor) and tensor.placements != param.placements:
        return tensor.redistribute(param.device_mesh, param.placements)
    return tensor


@torch.no_grad()
def whole(tensor: Any) -> Tensor:
    """Gather the whole tensor. All ranks must call this together."""
    return _waited_for(tensor.full_tensor()) if is_distributed(tensor) else tensor


@torch.no_grad()
def own_part(everything: Tensor, like: Any) -> Tensor:
    """Return what this rank would hold of a whole tensor, if that were sharded as `like` is."""
    if not is_distributed(like):
        return everything
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(everything.detach(), like.device_mesh, like.placements, src_data_rank=None))


def from_part(part: Tensor, like: Any) -> Tensor:
    """Return a DTensor that is sharded as `like` is, and of which this rank holds `part`."""
    if not is_distributed(like):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def gathered(state: Any) -> Any:
    """Return a state dict with whole tensors for its DTensors. Each moves to the host before the next is gathered."""
    if isinstance(state, dict):
        return {key: gathered(value) for key, value in state.items()}
    return whole(state).cpu() if is_distributed(state) else state


def _waited_for(tensor: Any) -> Tensor:
    """Unwrap the result of a collective that may still be running."""
    return tensor.wait() if hasattr(tensor, "wait") else tensor
