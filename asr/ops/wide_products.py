"""Speeds up the large affine layers and LSTM cells of a model that is only run forward on a CPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from asr.ops.joint_rnnt import cpu_products

_FEWEST_WEIGHTS = 2**20  # oneDNN prepares each new shape, which a small layer does not repay


def fast_wide_products(model: nn.Module) -> AbstractContextManager:
    """Return a context in which oneDNN computes the model's large float32 layers, wherever no gradient is needed."""
    return _UsingOneDnn() if any(map(_is_wide, model.parameters())) else nullcontext()


def _is_wide(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dim() == 2 and weight.numel() >= _FEWEST_WEIGHTS


class _UsingOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        is_plain = not (kwargs or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        if func is F.linear and is_plain and _is_wide(args[1]) and args[0].numel():
            x, weight, *bias = args
            return cpu_products.linear(x.reshape(-1, x.shape[-1]), weight, *bias).view(*x.shape[:-1], len(weight))
        if func is torch.lstm_cell and is_plain and _is_wide(args[2]) and args[0].numel():
            return _lstm_cell(*args)
        return func(*args, **(kwargs or {}))


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
) -> tuple[Tensor, Tensor]:
    output, memory = state
    gates = cpu_products.linear(x, weight_ih, bias_ih) + cpu_products.linear(output, weight_hh, bias_hh)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    memory = forget_gate.sigmoid() * memory + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory
