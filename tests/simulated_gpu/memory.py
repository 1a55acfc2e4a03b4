"""Device memory. A tensor on the simulated GPU is a plain CUDA tensor whose storage points into host memory."""

import weakref

import torch

from simulated_gpu import settings

DEVICE = torch.device("cuda", 0)
_empty = torch.empty  # before cuda_api wraps it


class Usage:
    """The bytes that are allocated on the device."""

    now = 0
    peak = 0


class Allocation:
    """The host memory behind one storage on the device."""

    def __init__(self, host_storage):
        self.size = 0  # for __del__, if the memory is refused
        needed = host_storage.nbytes()
        if Usage.now + needed > settings.current().memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {needed / 2**20:.2f} MiB.")
        self.host_storage = host_storage
        self.address = host_storage.data_ptr()
        self.size = needed
        self.filled_by = None  # the last asynchronous copy into this memory
        Usage.now += needed
        Usage.peak = max(Usage.peak, Usage.now)

    def __del__(self, usage=Usage):  # the default outlives the module's globals
        usage.now -= self.size


allocations = weakref.WeakValueDictionary()  # by address


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def storage_on_device(host_storage):
    """Make a storage on the device that shares the memory of one on the host, and keeps it alive."""
    allocation = allocations.get(host_storage.data_ptr())
    if allocation is None:
        allocation = Allocation(host_storage)
        if allocation.size:
            allocations[allocation.address] = allocation
    storage = torch._C._construct_storage_from_data_pointer(allocation.address, DEVICE, allocation.size)
    storage.allocation = allocation
    return storage


def on_device(tensor):
    """View a host tensor's memory as a tensor on the device."""
    storage = storage_on_device(tensor.untyped_storage())
    layout = {
        "nbytes": storage.nbytes(),
        "data_ptr": storage.data_ptr(),
        "size": tensor.shape,
        "stride": tensor.stride(),
        "storage_offset": tensor.storage_offset(),
        "dtype": tensor.dtype,
        "device": DEVICE,
    }
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def on_host(tensor):
    """View the memory of a tensor on the device as a host tensor."""
    storage = tensor.untyped_storage()
    view = _empty(0, dtype=tensor.dtype, device="cpu")
    # A storage of no bytes gets a new one, because an op may resize it.
    host_storage = storage.allocation.host_storage if storage.nbytes() else view.untyped_storage()
    view.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def follow_resize(tensor, view):
    """Give a tensor on the device the shape and the memory that an op has given to its view on the host."""
    storage = tensor.untyped_storage()
    if storage.nbytes() != view.untyped_storage().nbytes():
        if storage.nbytes():
            raise NotImplementedError("the simulated GPU can enlarge only a tensor without elements")
        storage = storage_on_device(view.untyped_storage())
    elif tensor.shape == view.shape:
        return
    tensor.set_(storage, view.storage_offset(), view.shape, view.stride())


def poison(tensor):
    """Fill a host tensor with values that show in the result of whatever reads them."""
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    elif tensor.dtype == torch.bool:
        tensor.fill_(True)
    else:
        tensor.fill_(min(0x7F7F7F7F, torch.iinfo(tensor.dtype).max))


def mark_pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor, device=None):
    return getattr(tensor.untyped_storage(), "pinned", False)
