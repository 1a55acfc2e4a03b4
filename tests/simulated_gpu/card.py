"""The simulated card, and the context that a process has on it."""

import os
from types import SimpleNamespace

import torch

from simulated_gpu import settings

NAME = "Simulated GPU"
# KiB of shared memory on a multiprocessor, from the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228}
_OTHER_SHARED_KIB = 100

_context_owner = None  # the id of the process that used the card first


def properties(device=None):
    now = settings.current()
    major, minor = now.capability
    shared = _SHARED_KIB.get(now.capability, _OTHER_SHARED_KIB) * 1024
    reserved = 1024 if major >= 8 else 0  # what the driver keeps of each program's shared memory
    return SimpleNamespace(
        name=NAME,
        major=major,
        minor=minor,
        gcnArchName="gfx942" if now.hip else NAME,
        uuid="00000000-0000-0000-0000-000000000000",
        total_memory=now.memory,
        multi_processor_count=now.multiprocessors,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=shared - reserved,
        shared_memory_per_multiprocessor=shared,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        L2_cache_size=2**20,
        warp_size=32,
    )


def arch_list():
    now = settings.current()
    if now.arch_list is not None:
        return list(now.arch_list)
    return ["gfx90a", "gfx942"] if now.hip else torch._C._cuda_getArchFlags().split()


def _has_kernel_image():
    """Machine code runs on later cards of its own major version, and PTX runs on all later cards."""
    capability = settings.current().capability
    for arch in arch_list():
        kind, _, number = arch.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        if built_for <= capability and (kind == "compute" or built_for[0] == capability[0]):
            return True
    return False


def check_kernel_image():
    if not settings.current().hip and not _has_kernel_image():
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")


def in_bad_fork():
    return _context_owner not in (None, os.getpid())


def initialize():
    """Make this process's context, which a forked child cannot use."""
    global _context_owner
    if in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    _context_owner = os.getpid()
    torch.cuda._initialized = True
