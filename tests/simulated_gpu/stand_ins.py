"""Stand-ins for the ops whose CUDA kernel has no twin on the CPU, and for those that would call cuDNN."""

from functools import partial

import torch

from simulated_gpu import generators, memory, records, streams

aten = torch.ops.aten


def _product_in_dtype(product):
    """Make the form of a matrix product that takes the result's dtype after its operands."""

    def compute(*operands_and_dtype, out=None, **factors):
        *operands, dtype = operands_and_dtype
        result = product(*(operand.float() for operand in operands), **factors).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return compute


def _with_half_to_float(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """Return the output, the new cell, and the activations of the gates for the backward pass."""
    if not input_gates.dtype == hidden_gates.dtype == cell.dtype:
        raise RuntimeError("_thnn_fused_lstm_cell: the gates and the cell must have one dtype")
    gates = input_gates.float() + hidden_gates.float()
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    i, f, g, o = gates.chunk(4, 1)
    activations = torch.cat([i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()], 1)
    i, f, g, o = activations.chunk(4, 1)
    new_cell = f * cell + i * g
    return tuple(x.to(cell.dtype) for x in (o * new_cell.tanh(), new_cell, activations))


def _lstm_cell_backward(grad_output, grad_new_cell, cell, new_cell, activations, has_bias):
    i, f, g, o = activations.chunk(4, 1)
    squashed = new_cell.tanh()
    if grad_output is None:
        grad_output = torch.zeros_like(cell)
    grad = grad_output * o * (1 - squashed**2)
    if grad_new_cell is not None:
        grad = grad + grad_new_cell
    by_gate = grad * g * i * (1 - i), grad * cell * f * (1 - f), grad * i * (1 - g**2)
    grad_gates = torch.cat([*by_gate, grad_output * squashed * o * (1 - o)], 1)
    return grad_gates, grad * f, grad_gates.sum(0) if has_bias else None


def _never(*args):
    return False


# These get and give host tensors.
CUDA_ONLY = {
    "aten::_log_softmax": _with_half_to_float(torch._log_softmax),
    "aten::_softmax": _with_half_to_float(torch._softmax),
    "aten::_thnn_fused_lstm_cell": _lstm_cell,
    "aten::_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "aten::_use_cudnn_ctc_loss": _never,
    "aten::_use_cudnn_ctc_loss.Tensor": _never,
    "aten::_use_miopen_ctc_loss": _never,
    "aten::_use_miopen_ctc_loss.Tensor": _never,
} | {
    f"aten::{name}.{overload}": _product_in_dtype(getattr(torch, name))
    for name in ("mm", "addmm", "bmm", "baddbmm")
    for overload in ("dtype", "dtype_out")
}


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return memory.on_host(tensor)

    @staticmethod
    def backward(ctx, grad):
        return memory.on_device(grad.clone())


class _ToDevice(torch.autograd.Function):
    """Also counts the launches of the backward pass."""

    @staticmethod
    def forward(ctx, tensor, name, launches):
        ctx.name = name
        ctx.launches = launches
        return memory.on_device(tensor.clone())

    @staticmethod
    def backward(ctx, grad):
        _count(f"{ctx.name}_backward", ctx.launches)
        return memory.on_host(grad), None, None


def _count(name, launches):
    if launches:
        records.count("ops", name, launches)
        streams.tick(launches)


def _through_host(op, *args, launches=1, host_argument=None, **kwargs):
    """Run `op` on the host, under autograd. Only the argument with the index `host_argument` belongs on the host."""
    name = op.overloadpacket.__name__

    def to_host(value):
        if isinstance(value, list | tuple):
            return [to_host(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu! (in {name})")
        streams.check_arrived(value)
        return _ToHost.apply(value)

    host_args = [value if index == host_argument else to_host(value) for index, value in enumerate(args)]
    _count(name, launches)
    with generators.drawing_on_device(), torch._C._DisableAutocast():
        results = op(*host_args, **kwargs)
    if isinstance(results, torch.Tensor):
        return _ToDevice.apply(results, name, launches)
    first, *others = results
    return _ToDevice.apply(first, name, launches), *(_ToDevice.apply(other, name, 0) for other in others)


def _refuse_backward(grad):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _lstm(op, steps, layers_and_directions, train, arguments, host_argument=None):
    # cuDNN's standard algorithm launches a product and a pointwise kernel for each step.
    results = _through_host(op, *arguments, launches=2 * steps * layers_and_directions, host_argument=host_argument)
    if results[0].requires_grad and not train:
        results[0].register_hook(_refuse_backward)
    return results


def _padded_lstm(*arguments):
    x, (hidden, _), *_, train, _, batch_first = arguments
    steps = x.shape[1] if batch_first else x.shape[0]
    return _lstm(aten.lstm.input, steps, len(hidden), train, arguments)


def _packed_lstm(*arguments):
    _, batch_sizes, (hidden, _), *_, train, _ = arguments
    return _lstm(aten.lstm.data, len(batch_sizes), len(hidden), train, arguments, host_argument=1)


# These get and give tensors on the device, above autograd.
CUDNN = {
    "aten::lstm.input": _padded_lstm,
    "aten::lstm.data": _packed_lstm,
    "aten::batch_norm": partial(_through_host, aten.batch_norm.default),
    "aten::scaled_dot_product_attention": partial(_through_host, aten.scaled_dot_product_attention.default),
}
