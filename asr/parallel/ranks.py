"""The processes of a run, and what they tell each other on the host, where no GPU is waited for."""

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
from asr.errors import UserError
from asr.parallel.settings import ParallelSettings
from asr.processes import end_with_parent

_Result = TypeVar("_Result")
_WHOLE_STAGE = timedelta(days=14)
_LOST_CONTACT = ("Connection closed by peer", "Connection reset", "Broken pipe", "Timed out waiting", "timed out")


class LostContact(ConnectionError):
    """The fault is another rank's."""


@dataclass(frozen=True)
class Ranks:
    """The defaults are those of a process that torchrun did not start."""

    rank: int = 0
    count: int = 1
    on_this_machine: int = 1
    joined: bool = False
    _host: Any = None
    _patient_host: Any = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def gather(self, value: _Result) -> list[_Result]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, self._host)
        return values

    def add_up(self, *numbers: int) -> list[int]:
        if self.count == 1:
            return list(numbers)
        dist.all_reduce(sums := torch.tensor(numbers), group=self._host)
        return sums.tolist()

    def on_rank_zero(self, work: Callable[[], object], takes_long: bool = False) -> None:
        """The others wait, past parallel.timeout only if the work `takes_long`, and fail if it fails."""
        if self.count == 1:
            work()
            return
        group, outcome = self._patient_host if takes_long else self._host, list[BaseException | None]([None])
        try:
            if self.is_rank_zero:
                work()
        except (UserError, OSError) as error:
            kind = UserError if isinstance(error, UserError) else OSError
            dist.broadcast_object_list([kind(str(error))], 0, group)
            raise
        dist.broadcast_object_list(outcome, 0, group)
        if outcome[0]:
            raise outcome[0]

    @contextmanager
    def explaining_lost_contact(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.count > 1 and dist.get_backend() == "nccl":  # it would wait for ranks that are in a collective
                atexit.unregister(_disconnect)
            from_gloo = self.count > 1 and isinstance(error, RuntimeError)  # which has no class of its own for these
            if not from_gloo or not any(sign in str(error) for sign in _LOST_CONTACT):
                raise
            raise LostContact(
                f"rank {self.rank} lost contact with another rank, which has died or has not answered within "
                "parallel.timeout. The same command goes on from the last checkpoint."
            ) from None


def join(settings: ParallelSettings, device: str) -> Ranks:
    """The ranks that torchrun started this process among, if it did."""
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
    settings.grid(count)
    on_gpu = device != "cpu" and torch.cuda.is_available()
    if on_gpu:
        check_gpus(here)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return _connect(on_gpu, here, settings.timeout)


def check_gpus(ranks: int) -> None:
    if ranks > (found := torch.cuda.device_count()):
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
    host, patient_host = (dist.new_group(backend="gloo", timeout=limit) for limit in (timeout, _WHOLE_STAGE))
    return Ranks(dist.get_rank(), dist.get_world_size(), on_this_machine, True, host, patient_host)


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
