"""Connects the ranks of a run. What they tell each other here goes between hosts, and never waits for a GPU."""

import atexit
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from asr import progress
from asr.devices import torch_has_kernels_for
from asr.errors import TrainingDiverged, UserError
from asr.parallel.settings import ParallelSettings
from asr.processes import end_with_parent

_Result = TypeVar("_Result")
_WHOLE_STAGE = timedelta(days=14)
_LOST_CONTACT = ("Connection closed by peer", "Connection reset", "Broken pipe", "Timed out waiting", "timed out")


class LostContact(ConnectionError):
    """Another rank has died or stopped answering."""


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks. The defaults are those of a process that torchrun did not start.

    Attributes:
        rank: This process's number, from 0.
        count: The number of ranks on all machines, which torch calls the world size.
        on_this_machine: The number of ranks that share this machine's cores.
        joined: Whether this process belongs to a process group, even one of a single rank.
    """

    rank: int = 0
    count: int = 1
    on_this_machine: int = 1
    joined: bool = False
    _host_group: Any = None  # a gloo group, with parallel.timeout
    _long_timeout_group: Any = None  # another, for waiting while rank 0 runs a whole stage

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def gather(self, value: _Result) -> list[_Result]:
        """Return every rank's value, in the order of the ranks. All ranks must call this together."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self._host_group)
        return values

    def add_up(self, *numbers: int) -> list[int]:
        """Return the sum of each number over all ranks. All ranks must call this together."""
        if self.count == 1:
            return list(numbers)
        sums = torch.tensor(numbers)
        dist.all_reduce(sums, group=self._host_group)
        return sums.tolist()

    def on_rank_zero(self, work: Callable[[], object], takes_long: bool = False) -> None:
        """Do `work` on rank 0 while the others wait. If it raises a `UserError` or an `OSError`, so do they.

        They give up after `parallel.timeout`, unless the work `takes_long`.
        """
        if self.count == 1:
            work()
            return
        group = self._long_timeout_group if takes_long else self._host_group
        outcome: list[BaseException | None] = [None]
        try:
            if self.is_rank_zero:
                work()
        except (UserError, OSError) as error:
            # A subclass may take other arguments than its message, and then cannot be unpickled.
            base_class = next(base for base in (TrainingDiverged, UserError, OSError) if isinstance(error, base))
            dist.broadcast_object_list([base_class(str(error))], 0, group)
            raise
        dist.broadcast_object_list(outcome, 0, group)
        if outcome[0]:
            raise outcome[0]

    @contextmanager
    def explaining_lost_contact(self) -> Iterator[None]:
        """Turn gloo's errors about a rank that is gone into `LostContact`."""
        try:
            yield
        except Exception as error:
            # Leaving NCCL in order would wait for the ranks that are still in a collective.
            if self.count > 1 and dist.get_backend() == "nccl":
                atexit.unregister(_disconnect)
            from_gloo = self.count > 1 and isinstance(error, RuntimeError)  # which has no class of its own for these
            if not from_gloo or not any(sign in str(error) for sign in _LOST_CONTACT):
                raise
            raise LostContact(
                f"rank {self.rank} lost contact with another rank, which has died or has not answered within "
                "parallel.timeout. The same command goes on from the last checkpoint."
            ) from None


def join(settings: ParallelSettings, device: str) -> Ranks:
    """Connect to the other ranks, if torchrun started this process, and give each rank its own GPU."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return Ranks()
    count = int(os.environ["WORLD_SIZE"])
    here = int(os.environ.get("LOCAL_WORLD_SIZE", count))
    if settings.layout == "single":
        if count > 1:
            raise UserError(
                f"torchrun started {count} ranks, but parallel=single. Add parallel=ddp, or another layout."
            )
        return Ranks()
    if settings.processes not in (None, count, here):
        raise UserError(f"torchrun started {count} ranks, but parallel.processes={settings.processes}. Leave it out.")
    settings.grid(count)  # which refuses a count that does not fit the layout
    on_gpu = device != "cpu" and torch.cuda.is_available() and torch_has_kernels_for(torch.device("cuda"))
    if on_gpu:
        check_gpus(here)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return _connect(on_gpu, here, settings.timeout)


def check_gpus(ranks: int) -> None:
    """Raise a `UserError` unless this machine has a GPU for each of its `ranks`."""
    found = torch.cuda.device_count()
    if ranks > found:
        raise UserError(
            f"{ranks} ranks need a GPU each, and this machine has {found}. Lower parallel.processes, or use device=cpu."
        )


@functools.cache  # the runs of a sweep share one connection
def _connect(on_gpu: bool, on_this_machine: int, seconds: float) -> Ranks:
    timeout = timedelta(seconds=seconds)
    if not dist.is_initialized():
        if "TORCHELASTIC_RUN_ID" in os.environ:
            end_with_parent(os.getppid())
        store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun's store outlasts a restart, with the addresses of the dead ranks in it.
        store = dist.PrefixStore(f"asr/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        gpu = torch.device("cuda", torch.cuda.current_device()) if on_gpu else None
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout, device_id=gpu)
        atexit.register(_disconnect)
    if dist.get_rank():
        progress.silence()
    host_group = dist.new_group(backend="gloo", timeout=timeout)
    long_timeout_group = dist.new_group(backend="gloo", timeout=_WHOLE_STAGE)
    return Ranks(dist.get_rank(), dist.get_world_size(), on_this_machine, True, host_group, long_timeout_group)


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
