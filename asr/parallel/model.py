"""Puts a model into one of the layouts: DDP, FSDP2, tensor parallel, or the last two together."""

import inspect
import logging
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from asr.models.blocks import blocks_of
from asr.models.frozen import copy_sharing_frozen
from asr.parallel import plans, shards
from asr.parallel.ranks import Ranks
from asr.parallel.settings import ParallelSettings

_Result = TypeVar("_Result")
_DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters
# torch 2.11 knows this argument only by its older name.
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_ARGUMENTS else "broadcast_buffers"


class _Root(nn.Module):
    """Gives DDP and FSDP the one `forward` that they act around, since a criterion calls several parts of a model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], _Result]) -> _Result:
        return function()


class ParallelModel:
    """Lays `model` out in place, so its parameters keep their names. Build the optimizer afterwards.

    The ranks that split layers between them form one replica of the model, and all get the same utterances.

    Attributes:
        data_parallel_size: The number of replicas, over which each batch is split.
        data_parallel_rank: The replica that this rank belongs to.
        reports_for_replica: Whether this rank counts its replica's utterances and losses in sums over all ranks.
        whole_copy: An unsharded copy of the model. Validation runs on it, since FSDP would hang if the ranks decoded
            unequal numbers of batches. It shares the frozen parameters, unless they get sharded.
    """

    def __init__(self, model: nn.Module, settings: ParallelSettings, ranks: Ranks) -> None:
        self.model = model
        self.ranks = ranks
        self.layout = settings.layout if ranks.joined else "single"
        self.data_parallel_size, self._tensor_parallel_size = settings.grid(ranks.count) if ranks.joined else (1, 1)
        self.data_parallel_rank, tensor_parallel_rank = divmod(ranks.rank, self._tensor_parallel_size)
        self.reports_for_replica = tensor_parallel_rank == 0
        self.whole_copy = copy_sharing_frozen(model)
        self._root: Any = None
        self._replicated: list[nn.Parameter] = []  # the parameters that tensor parallelism does not split
        if self.layout == "ddp":
            # DDP also compares the strides of dimensions of size 1, which do not change the order in memory.
            # Those of a channels-last convolution's gradient differ if it has one input channel.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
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
        shape = self.data_parallel_size, self._tensor_parallel_size
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "tensor"))
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # up to torch 2.11
        for group in mesh.get_all_groups():
            set_timeout(timedelta(seconds=settings.timeout), group)
        if settings.splits_layers:
            plan = plans.split_layers(self.model)
            parallelize_module(self.model, mesh["tensor"], plan)
            for name in plan:
                layer = self.model.get_submodule(name)
                layer.register_forward_hook(plans.wait_for_collective)
                # torch 2.14 can recurse without end as it compiles the product of DTensors whose shapes vary.
                vars(layer)["forward"] = torch.compiler.disable(layer.forward)
        # Found by name, since FSDP replaces the parameters.
        replicated = {
            name for name, param in self.model.named_parameters() if shards.pieces(param) < self._tensor_parallel_size
        }
        if self.layout != "tp":
            for block in blocks_of(self.model):
                fully_shard(block, mesh=mesh["data"])
            self._root = fully_shard(_Root(self.model), mesh=mesh["data"])
        self._replicated = [param for name, param in self.model.named_parameters() if name in replicated]
        self._tensor_group = mesh.get_group("tensor")

    @property
    def sharded_share(self) -> float:
        """The fraction of the weights of which each rank holds only a shard."""
        params = list(self.model.parameters())
        return sum(param.numel() for param in params if shards.pieces(param) > 1) / sum(map(torch.numel, params))

    def run(self, function: Callable[[], _Result], exchange_gradients: bool = True) -> _Result:
        """Call `function`, which runs the model forward, and return its result.

        With gradient accumulation, only a step's last micro-batch needs its backward pass to `exchange_gradients`.
        """
        if self._root is None:
            return function()
        if self.layout == "ddp":
            with nullcontext() if exchange_gradients else self._root.no_sync():
                return self._root(function)
        self._root.set_requires_gradient_sync(exchange_gradients)
        return self._root(function)

    @torch.no_grad()
    def finish_gradients(self, factor: float) -> None:
        """Make each gradient `factor` times the sum over the data-parallel ranks. DDP and FSDP leave the mean."""
        if self.layout == "single" and factor == 1:
            return
        params = [param for param in self.model.parameters() if param.grad is not None]
        for param in params:
            param.grad = shards.placed_like(param.grad, param)
        torch._foreach_mul_([shards.local(param.grad) for param in params], factor * self.data_parallel_size)
        # Ranks that compute the same gradient on GPUs round it differently, and their copies would drift apart.
        copies = [shards.local(param.grad) for param in self._replicated if param.grad is not None]
        if copies:
            flat = flatten(copies)
            dist.all_reduce(flat, group=self._tensor_group)
            unflatten(flat / self._tensor_parallel_size, copies)

    def state_dict(self, left_out: Collection[str] = ()) -> dict[str, Tensor]:
        """Return whole tensors in any layout, but for those named. All ranks must call this together."""
        return shards.gathered({name: value for name, value in self.model.state_dict().items() if name not in left_out})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load whole tensors, of which each rank keeps its own shards."""
        held = self.model.state_dict()
        parts = {name: shards.own_part(value, held.get(name)) for name, value in state.items()}
        self.model.load_state_dict({name: shards.from_part(part, held.get(name)) for name, part in parts.items()})


def flatten(tensors: list[Tensor]) -> Tensor:
    """Return a copy of the tensors' elements, end to end."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, into: list[Tensor]) -> None:
    """Copy the result of `flatten` back into the tensors."""
    parts = flat.split([tensor.numel() for tensor in into])
    torch._foreach_copy_(into, [part.view(tensor.shape) for part, tensor in zip(parts, into, strict=True)])
