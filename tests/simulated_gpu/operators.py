"""Replaces each of torch's CUDA kernels by a call of the CPU's kernel on the same memory.

This happens at the bottom of torch's dispatcher, so autograd, CUDA's autocast and the composite ops are the real ones,
in every thread. Ops on host tensors are left alone.
"""

import contextlib
import functools
import warnings

import torch

from simulated_gpu import card, generators, memory, records, stand_ins, streams

_HOST = torch.device("cpu")

# These only rearrange sizes and strides, though their schemas do not say so, or are made of other ops.
_LEFT_ALONE = {
    "_pack_padded_sequence", "_unsafe_view", "as_strided_", "detach_", "is_pinned", "is_same_size", "is_set_to",
    "lift", "set_", "squeeze_", "t_", "transpose_", "unsafe_split", "unsafe_split_with_sizes", "unsqueeze_",
    "_to_copy", "_pin_memory", "_has_same_storage_numel",
}  # fmt: skip
_ALLOCATE = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_LAUNCH_NOTHING = _ALLOCATE | {"resize_", "resize_as_", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"}
_INDEX = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
# The CUDA kernels of these ops make the host wait, mostly to learn the size of the result.
_WAIT = {
    "_ctc_loss", "_ctc_loss_backward", "_linalg_check_errors", "_local_scalar_dense", "_unique", "_unique2", "allclose",
    "bincount", "equal", "masked_select", "nonzero", "unique_consecutive", "unique_dim",
}  # fmt: skip
# The CUDA kernels of these ops add with atomics.
_ADD_IN_ANY_ORDER = {
    "_ctc_loss_backward", "convolution_backward", "index_add", "index_add_", "index_reduce", "index_reduce_",
    "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_",
}  # fmt: skip


def _register(name, dispatch_key, kernel):
    """Make a Python function the kernel of an op, such as "aten::add.Tensor", in place of torch's own."""
    library = _library(name.partition("::")[0])
    library.impl(name, getattr(torch._C.DispatchKey, dispatch_key), kernel, False)


@functools.cache
def _library(namespace):
    """The cache also keeps the library alive, whose kernels would be withdrawn with it."""
    return torch._C._dispatch_library("IMPL", namespace, "")


def route_to_host(namespace):
    """Replace the CUDA kernels of the ops in a namespace."""
    names = set()
    for key in "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional":
        names.update(torch._C._dispatch_get_registrations_for_dispatch_key(key))
    for name in names:
        if name.startswith(f"{namespace}::") and _computes(name):
            _register(name, "CUDA", _Operator(name))


def install():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        route_to_host("aten")
    _register("aten::_to_copy", "CUDA", _to_copy)
    _register("aten::_pin_memory", "CPU", _pin_memory)
    _register("aten::is_pinned", "CPU", memory.is_pinned)
    for name, kernel in stand_ins.CUDNN.items():
        _register(name, "AutogradCUDA", kernel)
        _register(name, "CUDA", kernel)


def _computes(name):
    base, _, overload = name.partition(".")
    if base.partition("::")[2] in _LEFT_ALONE:
        return False
    aliases = [argument.alias_info for argument in torch._C._get_schema(base, overload).arguments]
    is_view = any(alias is not None and not alias.is_write for alias in aliases)
    return not is_view


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class _Operator:
    """The simulated CUDA kernel of one op."""

    def __init__(self, full_name):
        self._full_name = full_name
        self._namespace, _, rest = full_name.partition("::")
        self._name, _, self._overload = rest.partition(".")

    @functools.cached_property
    def _op(self):
        packet = getattr(getattr(torch.ops, self._namespace), self._name)
        return getattr(packet, self._overload or "default")

    @functools.cached_property
    def _is_random(self):
        return torch.Tag.nondeterministic_seeded in self._op.tags

    def __call__(self, *args, **kwargs):
        card.initialize()
        if self._name == "copy_":
            return _copy(*args, **kwargs)
        tensors = list(_tensors_in([*args, *kwargs.values()]))
        self._check_devices(args, kwargs, tensors)
        self._record(args, kwargs, tensors)
        with generators.drawing_on_device() if self._is_random else contextlib.nullcontext():
            return self._run_on_host(args, kwargs)

    def _check_devices(self, args, kwargs, tensors):
        on_host = [tensor for tensor in tensors if not tensor.is_cuda]
        if not on_host or self._name in ("_ctc_loss", "_ctc_loss_backward") or self._name.startswith("_use_"):
            return
        if self._name in _INDEX:
            if not args[0].is_cuda:
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            on_host = [tensor for tensor in on_host if not any(tensor is index for index in args[1])]
        written = [args[0] if self._name.endswith("_") else None, kwargs.get("out")]
        for tensor in on_host:
            if tensor.dim() or any(tensor is other for other in written):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! "
                    f"(in {self._full_name})"
                )

    def _waits(self, args, kwargs):
        if self._name in _INDEX:
            return _indexing_waits(*args)
        if self._name == "repeat_interleave":
            return kwargs.get("output_size") is None
        return self._name in _WAIT

    def _record(self, args, kwargs, tensors):
        if self._name in _LAUNCH_NOTHING:
            return
        for tensor in tensors:
            if tensor.is_cuda:
                streams.check_arrived(tensor)
        if self._waits(args, kwargs):
            streams.host_waits(self._name)
        if self._name in _ADD_IN_ANY_ORDER and tensors[0].is_floating_point():
            records.count("unordered_sums", records.site(self._name))
        card.check_kernel_image()
        records.count("ops", self._name)
        streams.tick()

    def _run_on_host(self, args, kwargs):
        originals = {}  # by the id of its view on the host: a tensor on the device, and that view

        def to_host(value):
            if isinstance(value, torch.Tensor) and value.is_cuda:
                view = memory.on_host(value)
                originals[id(view)] = value, view
                return view
            if isinstance(value, list | tuple):
                return [to_host(item) for item in value]
            if isinstance(value, torch.device) and value.type == "cuda":
                return _HOST
            return value

        def to_device(value):
            if isinstance(value, list | tuple):
                return type(value)([to_device(item) for item in value])
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in originals:
                return originals[id(value)][0]
            if self._name in _ALLOCATE:
                memory.poison(value)
            return memory.on_device(value)

        kernel = stand_ins.CUDA_ONLY.get(self._full_name, self._op)
        with torch._C._DisableAutocast():
            result = kernel(*to_host(args), **{key: to_host(value) for key, value in kwargs.items()})
        if self._op._schema.is_mutable:
            for tensor, view in originals.values():
                memory.follow_resize(tensor, view)
        wanted_device = kwargs.get("device") or memory.DEVICE
        return to_device(result) if wanted_device.type == "cuda" else result


def _indexing_waits(tensor, indices, values=None, accumulate=False, unsafe=False):
    """A mask has to be counted, and indices on the host have to be copied."""
    given = [index for index in indices if index is not None]
    masks = [index for index in given if index.dtype == torch.bool]
    fills_a_constant = values is not None and values.is_cpu and values.numel() == 1 and not accumulate
    if fills_a_constant and len(given) == len(masks) == 1 and masks[0].is_cuda:
        return False  # torch turns this into masked_fill_
    return bool(masks) or any(index.is_cpu and index.dim() for index in given)


def _copy(destination, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=destination.dtype)
    if not destination.numel():
        return destination
    views = []
    for tensor in destination, source:
        if tensor.is_cuda:
            streams.check_arrived(tensor)
        views.append(memory.on_host(tensor) if tensor.is_cuda else tensor)
    views[0].copy_(views[1])
    streams.tick()
    if destination.is_cuda and source.is_cuda:
        records.count("ops", "copy_")
        return destination

    what = "copy to the device" if destination.is_cuda else "copy to the host"
    if destination.is_cuda:
        records.count("copies_to_device", records.site(what))
    host_tensor = source if destination.is_cuda else destination
    if non_blocking and memory.is_pinned(host_tensor):
        streams.start_copy(source, destination)
    else:
        streams.host_waits(what)
    return destination


def _to_copy(tensor, *, non_blocking=False, pin_memory=None, **options):
    """Convert or move a tensor. As in torch, an asynchronous copy to the host lands in pinned memory."""
    result = torch.empty_like(tensor, **options)
    if non_blocking and result.is_cpu:
        memory.mark_pinned(result)
    return result if result.is_meta else result.copy_(tensor, non_blocking)


def _pin_memory(tensor, device=None):
    card.initialize()
    return memory.mark_pinned(tensor.clone())
