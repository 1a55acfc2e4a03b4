"""Launches Triton kernels on the simulated GPU: in the interpreter, with a look at each access to memory."""

import functools
import inspect
import itertools
import os
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import build, interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from simulated_gpu import card, interleaving, records, settings, streams
from simulated_gpu.bounds import Bounds
from simulated_gpu.interpreter import is_bfloat16, mend_interpreter, rounded_to_bfloat16, widened

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_builder = interpreter.interpreter_builder


class _Launch:
    """The launch that is running."""

    current = None

    def __init__(self, name, tensors):
        self.name = name
        self.bounds = Bounds.of_tensors(tensors)
        self.follows_addresses = False
        self.scheduler = None
        self.gives_wrong_numbers = settings.current().kernel_has_fault(name, "wrong")
        self.has_floats = any(tensor.is_floating_point() for tensor in tensors)
        self.float_targets = []  # the addresses of its atomic additions of floats

    def before_access(self, what, pointers, mask, writes=False, polls=False):
        """Check the addresses, and return those that are not masked."""
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if not self.bounds.contain(addresses):
            raise IndexError(f"{self.name}: a {what} is out of bounds")
        if self.scheduler is not None:
            self.scheduler.before_access(writes, polls)
        return addresses

    def stored(self, value):
        if not self.gives_wrong_numbers:
            return value
        if is_bfloat16(value):
            return rounded_to_bfloat16(widened(value).data * 1.25)
        if value.data.dtype.kind == "f":
            return TensorHandle(value.data * 1.25, value.dtype)
        return value if self.has_floats else TensorHandle(value.data + 1, value.dtype)

    def adds_in_any_order(self):
        """Tell whether two atomic additions of floats went to one address."""
        if not self.float_targets:
            return False
        addresses = np.concatenate(self.float_targets)
        return len(np.unique(addresses)) < len(addresses)


def _watch_memory():
    plain_load = InterpreterBuilder.create_masked_load
    plain_store = InterpreterBuilder.create_masked_store
    plain_atomic = InterpreterBuilder.create_atomic_rmw
    plain_int_to_pointer = InterpreterBuilder.create_int_to_ptr

    def load(builder, pointers, mask, *args, **kwargs):
        _Launch.current.before_access("load", pointers, mask)
        return plain_load(builder, pointers, mask, *args, **kwargs)

    def store(builder, pointers, value, mask, *args):
        _Launch.current.before_access("store", pointers, mask, writes=True)
        return plain_store(builder, pointers, _Launch.current.stored(value), mask, *args)

    def atomic(builder, operation, pointers, value, mask, *args):
        launch = _Launch.current
        is_float = value.data.dtype.kind == "f"
        polls = not is_float and value.data.size == 1 and not value.data.any()
        addresses = launch.before_access("atomic operation", pointers, mask, writes=not polls, polls=polls)
        if is_float:
            launch.float_targets.append(addresses)
            value = launch.stored(value)
        return plain_atomic(builder, operation, pointers, value, mask, *args)

    def int_to_pointer(builder, *args):
        # A kernel that reads addresses from a table may reach any tensor on the device.
        launch = _Launch.current
        if not launch.follows_addresses:
            launch.bounds = Bounds.of_all_allocations()
            launch.follows_addresses = True
        return plain_int_to_pointer(builder, *args)

    InterpreterBuilder.create_masked_load = load
    InterpreterBuilder.create_masked_store = store
    InterpreterBuilder.create_atomic_rmw = atomic
    InterpreterBuilder.create_int_to_ptr = int_to_pointer


def _check_compiler():
    """Triton builds a C module before its first launch. Without a compiler, its own search for one raises."""
    if "no_compiler" in settings.current().faults:
        with mock.patch.dict(os.environ, PATH=""):
            os.environ.pop("CC", None)
            build._find_compiler.__wrapped__("c")


def _create_driver():
    _check_compiler()

    def target():
        major, minor = settings.current().capability
        return GPUTarget("hip", "gfx942", 64) if settings.current().hip else GPUTarget("cuda", 10 * major + minor, 32)

    return SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=target)


def _tensors_among(arguments):
    for argument in arguments:
        if isinstance(argument, TensorDescriptor):
            yield argument.base
        elif isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from _tensors_among(argument)


@functools.cache
def _parameters(kernel):
    """Give a kernel's signature, and the names of its compile-time constants."""
    return inspect.signature(kernel.fn), interpreter.GridExecutor(kernel.fn, kernel.arg_names, None).constexprs


def _check_launch(name, tensors, grid, cooperative):
    for tensor in tensors:
        if not tensor.is_cuda:
            raise ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?) in {name}")
        streams.check_arrived(tensor)
    if not all(0 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument: the grid {grid} of {name}")
    # Only one program on each multiprocessor is sure to fit, whatever registers it takes.
    if cooperative and np.prod(grid) > settings.current().multiprocessors:
        raise RuntimeError(f"Triton Error [CUDA]: too many blocks in cooperative launch of {name}")


def _run_programs(kernel, arguments, grid, launch, cooperative):
    constants = _parameters(kernel)[1]
    values = {key: value if key in constants else interpreter._implicit_cvt(value) for key, value in arguments.items()}
    function = kernel.rewrite()
    indices = list(itertools.product(*map(range, grid)))
    _builder.set_grid_dim(*grid)

    def select(index):
        _builder.set_grid_idx(*index)

    def body():
        with np.errstate(all="ignore"):  # masked lanes are computed too
            function(**values)

    if len(indices) > 1 and (cooperative or interleaving.plan):
        launch.scheduler = interleaving.Scheduler(interleaving.plan or interleaving.Plan(), indices, select, body)
        launch.scheduler.run()
    else:
        for index in indices:
            select(index)
            body()


def _launch(kernel, *args, grid, warmup=False, launch_cooperative_grid=False, **kwargs):
    _check_compiler()
    card.initialize()
    if warmup:
        return _Compiled(kernel)
    name = kernel.fn.__name__
    signature = _parameters(kernel)[0]
    bound = signature.bind(*args, **{key: value for key, value in kwargs.items() if key in signature.parameters})
    bound.apply_defaults()
    grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    tensors = list(_tensors_among(bound.arguments.values()))
    _check_launch(name, tensors, grid, launch_cooperative_grid)

    now = settings.current()
    records.count("launches", name)
    streams.tick(slow=now.kernel_has_fault(name, "slow"))
    if now.kernel_has_fault(name, "hang"):
        threading.Event().wait()
    if now.run_kernels:
        started = time.process_time()
        _Launch.current = _Launch(name, tensors)
        _run_programs(kernel, bound.arguments, grid, _Launch.current, launch_cooperative_grid)
        if _Launch.current.adds_in_any_order():
            records.count("unordered_sums", records.site(name))
        records.count("kernel_seconds", name, time.process_time() - started)
    return _Compiled(kernel)


class _Compiled:
    """What a launch returns: `compiled[grid](*arguments, stream=stream)` launches the kernel again."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        return lambda *args, stream=None: _launch(self._kernel, *args, grid=grid)


def install():
    mend_interpreter()
    _watch_memory()
    InterpretedFunction.run = _launch
    sys.modules[type(triton.runtime.driver).__module__]._create_driver = _create_driver
