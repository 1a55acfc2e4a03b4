"""A model in one of the layouts: DDP, FSDP2, tensor parallel, or the last two together."""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from asr.models.blocks import blocks_of
from asr.parallel import plans, shards
from asr.parallel.ranks import Ranks
from asr.parallel.settings import ParallelSettings

_Result = TypeVar("_Result")
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # not yet in torch 2.11
_SYNC_BUFFERS = "forward_sync_buffers" if _RENAMED else "broadcast_buffers"


class _Root(nn.Module):
    """DDP and FSDP act around one `forward`, while a criterion calls several parts of its model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], _Result]) -> _Result:
        return function()


class ParallelModel:
    """Lays `model` out in place, so its parameters keep their names. Build the optimizer afterwards.

    A batch is dealt into `shares`. Ranks that split layers between them all work on the same `share`.
    """

    def __init__(self, model: nn.Module, settings: ParallelSettings, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self.layout = settings.layout if ranks.joined else "single"
        self.data_parallel_size, self._across = settings.grid(ranks.count) if ranks.joined else (1, 1)
        self.data_parallel_rank, place = divmod(ranks.rank, self._across)
        self.reports_for_replica = place == 0  # so that sums over the ranks count each share once
        self.whole_copy = copy.deepcopy(model)  # FSDP would hang if ranks validated unequal numbers of batches on it
        self._root: Any = None
        self._copied: list[nn.Parameter] = []
        if self.layout == "ddp":
            options: dict[str, Any] = {_SYNC_BUFFERS: False}  # the trainer averages batch norm's, once a step
            self._root = DistributedDataParallel(_Root(model), gradient_as_bucket_view=True, **options)
        elif self.layout != "single":
            self._shard(settings)

    def _shard(self, settings: ParallelSettings) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import parallelize_module

        for param in self.model.parameters():  # as DDP does: machines may differ in how they initialise
            dist.broadcast(param.detach(), 0)
        # It would advise on gathering a tensor that is sharded twice, which the user cannot act on.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        device = next(self.model.parameters()).device
        mesh = init_device_mesh(device.type, (self.data_parallel_size, self._across), mesh_dim_names=("data", "tensor"))
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # up to torch 2.11
        for group in mesh.get_all_groups():
            set_timeout(timedelta(seconds=settings.timeout), group)
        if settings.splits_layers:
            parallelize_module(self.model, mesh["tensor"], plan := plans.split_layers(self.model))
            for name in plan:
                self.model.get_submodule(name).register_forward_hook(plans.arrived)
        copied = {name for name, param in self.model.named_parameters() if shards.pieces(param) < self._across}
        if self.layout != "tp":
            for block in blocks_of(self.model):
                fully_shard(block, mesh=mesh["data"])
            self._root = fully_shard(_Root(self.model), mesh=mesh["data"])
        self._copied = [param for name, param in self.model.named_parameters() if name in copied]
        self._tensor_group = mesh.get_group("tensor")

    @property
    def sharded_share(self) -> float:
        params = list(self.model.parameters())
        return sum(param.numel() for param in params if shards.pieces(param) > 1) / sum(map(torch.numel, params))

    def run(self, function: Callable[[], _Result], last: bool = True) -> _Result:
        """A pass through the model. Only the backward of an update's `last` pass exchanges gradients."""
        if self._root is None:
            return function()
        if self.layout != "ddp":
            self._root.set_requires_gradient_sync(last)
        with self._root.no_sync() if self.layout == "ddp" and not last else nullcontext():
            return self._root(function)

    @torch.no_grad()
    def finish_gradients(self, factor: float) -> None:
        """Make each gradient `factor` times the sum over the shares. DDP and FSDP leave the mean."""
        if self.layout == "single" and factor == 1:
            return
        params = [param for param in self.model.parameters() if param.grad is not None]
        for param in params:
            param.grad = shards.placed_like(param.grad, param)
        torch._foreach_mul_([shards.local(param.grad) for param in params], factor * self.data_parallel_size)
        # Ranks that compute the same gradient on GPUs round it differently, and their copies would drift apart.
        if copies := [shards.local(param.grad) for param in self._copied if param.grad is not None]:
            dist.all_reduce(flat := flatten(copies), group=self._tensor_group)
            unflatten(flat / self._across, copies)

    def state_dict(self) -> dict[str, Tensor]:
        """Whole tensors, in any layout. All ranks must call this together."""
        return shards.gathered(self.model.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        held = self.model.state_dict()
        parts = {name: shards.own_part(value, held.get(name)) for name, value in state.items()}
        self.model.load_state_dict({name: shards.from_part(part, held.get(name)) for name, part in parts.items()})


def flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, into: list[Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in into])
    torch._foreach_copy_(into, [part.view(tensor.shape) for part, tensor in zip(parts, into, strict=True)])
