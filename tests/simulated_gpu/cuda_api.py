"""Replaces the functions of torch that would ask the CUDA driver."""

import ctypes
import functools
from pathlib import Path

import torch

from simulated_gpu import card, generators, memory, settings, streams

_kept_alive = []


def _nothing(*args, **kwargs):
    return None


def _always(value):
    return lambda *args, **kwargs: value


def _claim_primary_context():
    """Make CUDAHooks::hasPrimaryContext return true. The autograd engine calls it from C++, and it asks the driver."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    get_cuda_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_cuda_hooks.restype = ctypes.c_void_p
    vtable_pointer = ctypes.c_void_p.from_address(get_cuda_hooks())

    header = 2  # in the Itanium ABI, an offset and the type's description come before the methods
    method = 4  # after two destructors, isBuilt and isAvailable: see ATen/detail/AcceleratorHooksInterface.h
    word = ctypes.sizeof(ctypes.c_void_p)
    vtable_type = ctypes.c_void_p * 96  # more entries than the class has
    vtable = vtable_type.from_buffer_copy(vtable_type.from_address(vtable_pointer.value - header * word))
    answer = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(_always(True))
    vtable[header + method] = ctypes.cast(answer, ctypes.c_void_p)
    vtable_pointer.value = ctypes.addressof(vtable) + header * word
    _kept_alive.extend([vtable, answer])


def _reset_peak_memory_stats(device=None):
    memory.Usage.peak = memory.Usage.now


def _mem_get_info(device=None):
    total = settings.current().memory
    return total - memory.Usage.now, total


def _is_bf16_supported(including_emulation=True):
    now = settings.current()
    return now.hip or now.capability >= (8, 0) or including_emulation


_TORCH_CUDA = {
    "is_available": _always(True),
    "device_count": _always(1),
    "current_device": _always(0),
    "set_device": _nothing,
    "_exchange_device": _always(0),
    "_maybe_exchange_device": _always(0),
    "_lazy_init": card.initialize,
    "_is_in_bad_fork": card.in_bad_fork,
    "get_device_properties": card.properties,
    "get_arch_list": card.arch_list,
    "is_bf16_supported": _is_bf16_supported,
    "is_current_stream_capturing": _always(False),
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.using_stream,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "synchronize": streams.synchronize,
    "set_sync_debug_mode": streams.set_sync_debug_mode,
    "get_sync_debug_mode": streams.get_sync_debug_mode,
    "empty_cache": _nothing,
    "mem_get_info": _mem_get_info,
    "memory_allocated": lambda device=None: memory.Usage.now,
    "memory_reserved": lambda device=None: memory.Usage.now,
    "max_memory_allocated": lambda device=None: memory.Usage.peak,
    "memory_stats_as_nested_dict": lambda device=None: {"allocated_bytes": {"all": {"peak": memory.Usage.peak}}},
    "max_memory_reserved": lambda device=None: memory.Usage.peak,
    "reset_peak_memory_stats": _reset_peak_memory_stats,
    "manual_seed": generators.manual_seed,
    "manual_seed_all": generators.manual_seed,
    "initial_seed": generators.default.initial_seed,
    "get_rng_state": generators.get_rng_state,
    "set_rng_state": generators.set_rng_state,
}
_TORCH_C = {
    "_accelerator_getDeviceIndex": _always(0),
    "_accelerator_setDeviceIndex": _nothing,
    "_accelerator_exchangeDevice": _always(0),
    "_accelerator_maybeExchangeDevice": _always(0),
    "_accelerator_getStream": streams.current_stream,
    "_accelerator_synchronizeDevice": streams.synchronize,
}


def _with_pinning(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        if pin_memory:
            card.initialize()
            memory.mark_pinned(tensor)
        return tensor

    return make


def _replace_storage_methods():
    """torch.load and deepcopy allocate storages directly, with no op that could be replaced."""
    plain_to = torch.UntypedStorage.to

    def to(storage, *, device, non_blocking=False):
        if torch.device(device).type != "cuda":
            return plain_to(storage, device=device, non_blocking=non_blocking)
        return storage if storage.is_cuda else copy_to(storage, memory.DEVICE)

    def copy_to(storage, device):
        return torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage().copy_(storage)

    torch.UntypedStorage.to = to
    torch.UntypedStorage.clone = lambda storage: copy_to(storage, storage.device)


def install():
    torch._C._ensureCUDADeviceGuardSet()  # guards that do nothing
    _claim_primary_context()
    torch.autograd.set_multithreading_enabled(False)  # the engine's thread for a GPU would ask the driver
    vars(torch.cuda).update(_TORCH_CUDA)
    vars(torch._C).update(_TORCH_C)
    torch.Generator = generators.Generator
    torch.Tensor.record_stream = _nothing
    torch.nn.RNNBase.flatten_parameters = _nothing
    torch.distributed.is_nccl_available = _always(False)
    for name in "empty", "empty_like", "zeros", "ones", "full", "tensor":
        setattr(torch, name, _with_pinning(getattr(torch, name)))
    _replace_storage_methods()
    if settings.current().hip:
        torch.version.hip = "7.0.0"
        torch.version.cuda = None
