"""Host-to-device copies that do not wait for the device, and that can be made many at once."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 256  # bytes; kernels load faster from aligned addresses, and Triton compiles anew for other ones
_SMALL = 4096  # elements; a tensor up to this size is recognised by its values
_COMPARABLE_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)


class _Copy(NamedTuple):
    source: Tensor  # held so that no other tensor can take its id
    on_device: Tensor


_copies: ContextVar[dict[Hashable, _Copy] | None] = ContextVar("copies on the device", default=None)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on the device, without waiting for a GPU. The result may be shared, so do not write to it."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    copies = _copies.get()
    if copies is None or tensor.requires_grad:
        return _copy_from_pinned_memory(tensor, device)
    key = _key(tensor, device)
    if key not in copies:
        copies[key] = _Copy(tensor, _copy_from_pinned_memory(tensor, device))
    return copies[key].on_device


@contextmanager
def sent_together(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Send host tensors to a GPU in one copy, and let `to_device` find them there until the context ends.

    Inside the context, `to_device` makes no copy of a tensor that has been sent, nor of a small one with the same
    values. So a batch's lengths travel once, however many layers ask for them. A large tensor must not change.
    One that is already in pinned memory is left to go by itself, which saves moving it on the host.
    """
    if device.type != "cuda":
        yield
        return
    copies = dict(_copies.get() or {})
    on_host = {_key(tensor, device): tensor for tensor in tensors if tensor.is_cpu and not tensor.requires_grad}
    unsent = {key: tensor for key, tensor in on_host.items() if key not in copies and not _is_large_and_pinned(tensor)}
    if unsent:
        arrived = _copy_as_one(list(unsent.values()), device)
        for (key, source), on_device in zip(unsent.items(), arrived, strict=True):
            copies[key] = _Copy(source, on_device)
    token = _copies.set(copies)
    try:
        yield
    finally:
        _copies.reset(token)


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield the tensors in a nest of dataclasses, tuples and lists."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name))


def _key(tensor: Tensor, device: torch.device) -> Hashable:
    gpu = torch.cuda.current_device() if device.index is None else device.index
    if tensor.numel() <= _SMALL and tensor.dtype in _COMPARABLE_DTYPES:
        return gpu, tensor.dtype, tensor.shape, tensor.numpy().tobytes()
    return gpu, id(tensor)


def _is_large_and_pinned(tensor: Tensor) -> bool:
    return tensor.numel() > _SMALL and tensor.is_pinned()


def _copy_from_pinned_memory(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory may wait for the stream; one from pinned memory never does.
    return tensor.pin_memory().to(device, non_blocking=True)


def _copy_as_one(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    starts = []
    size = 0
    for tensor in tensors:
        starts.append(size)
        size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT

    def views_of(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=True)
        ]

    staging = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    for view, tensor in zip(views_of(staging), tensors, strict=True):
        view.copy_(tensor)
    return views_of(staging.to(device, non_blocking=True))
