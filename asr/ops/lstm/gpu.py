"""An LSTM stack on a GPU. Everything but the recurrence is a large cuBLAS product.

One layer's step is too little work for a whole GPU, so the layers run together, each a chunk of steps behind the
one below it. Between two launches, cuBLAS carries the finished chunks from layer to layer.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from asr.ops.lstm import LayerWeights
from asr.ops.lstm.gpu_steps import COUNTER_STRIDE, backward_steps, forward_steps
from asr.ops.lstm.packing import Packing

CHUNK = 32  # steps
ALIGNMENT = 128  # every tile divides a width that is a multiple of this


class Tiling(NamedTuple):
    rows: int
    units: int
    depth: int  # of one slice of the product
    warps: int
    stages: int
    programs: int  # for each multiprocessor


def _tiling(forward: bool, dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        return Tiling(32, 16, 32, 4, 3, 1) if forward else Tiling(32, 32, 64, 4, 3, 1)
    return Tiling(64, 32, 64, 4, 4, 2) if forward else Tiling(64, 32, 128, 4, 4, 2)


class _Wavefront:
    """The launches of one pass. At tick k, layer l works on chunk k - l."""

    def __init__(self, forward: bool, packing: Packing, gates: Tensor, weights: Tensor) -> None:
        self.forward, self.packing, self.chunks = forward, packing, packing.chunks(CHUNK)
        self.layers, self.rows, self.width = len(gates), gates.shape[1], gates.shape[2] // 4
        self.tiling = tiling = _tiling(forward, gates.dtype)
        self.tiles = triton.cdiv(packing.running, tiling.rows)
        if forward:  # the four gates of a tile's units side by side
            weights = weights.view(self.layers, 4, -1, tiling.units, self.width).transpose(1, 2).flatten(0, 3)
        else:
            weights = weights.mT.flatten(0, 1)
        self.weights = weights.contiguous()
        self.tickets = gates.new_zeros(len(self.chunks) + self.layers - 1, dtype=torch.int32)
        self.finished = self.tickets.new_zeros(self.layers, packing.steps, self.tiles, COUNTER_STRIDE.value)
        self.processors = torch.cuda.get_device_properties(gates.device).multi_processor_count if gates.is_cuda else 1

    def launches(self, *arguments: Any) -> Iterator[list[tuple[int, slice]]]:
        """After each launch, yields the layers that it advanced, with their rows."""
        tiling, starts, ticks = self.tiling, self.packing.starts, range(len(self.tickets))
        for tick in ticks if self.forward else reversed(ticks):
            layers = range(max(0, tick + 1 - len(self.chunks)), min(tick + 1, self.layers))
            earliest = (tick - layers[-1]) * CHUNK
            busy_tiles = triton.cdiv(starts[earliest + 1] - starts[earliest], tiling.rows)
            tasks = len(layers) * busy_tiles * self.width // tiling.units
            programs = min(tasks, self.processors * tiling.programs)
            (forward_steps if self.forward else backward_steps)[(programs,)](
                self.weights, *arguments, self.packing.device_starts, self.tickets, self.finished,
                self.rows, self.packing.steps, self.tiles, tick, layers[0], len(layers), busy_tiles, CHUNK,
                self.width, tiling.rows, tiling.units, tiling.depth, num_warps=tiling.warps, num_stages=tiling.stages,
            )  # fmt: skip
            yield [(layer, self.chunks[tick - layer]) for layer in layers]


def keep_masks(shape: Sequence[int], dropout: float, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - dropout)


def _grad_weight(grad_gates: Tensor, inputs: Tensor) -> Tensor:
    if inputs.is_cuda and inputs.dtype != torch.float32 and len(inputs):
        return torch.mm(grad_gates.T, inputs, out_dtype=torch.float32)
    return grad_gates.T @ inputs


class _Stack(torch.autograd.Function):
    """Its buffers are (layers, rows + 1, ...): `Packing.unpack` needs the spare row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing, dropout: float, dtype: torch.dtype, *weights: Tensor) -> Tensor:
        layers, width = len(weights) // 4, weights[1].shape[1]
        x = packing.pack(x).to(dtype)
        input_weights = [weight.to(dtype) for weight in weights[::4]]
        recurrent = torch.stack(weights[1::4]).to(dtype)
        biases = (torch.stack(weights[2::4]) + torch.stack(weights[3::4])).to(dtype).unbind()
        gates = x.new_empty(layers, packing.rows + 1, 4 * width)
        outputs, previous = (x.new_empty(layers, packing.rows + 1, width) for _ in range(2))
        cells = torch.empty_like(outputs, dtype=torch.float32)
        keep = keep_masks(outputs.shape, dropout, x.device) if dropout else None

        torch.addmm(biases[0], x, input_weights[0].T, out=gates[0, :-1])
        wavefront = _Wavefront(True, packing, gates, recurrent)
        for done in wavefront.launches(previous, gates, cells, outputs, keep, 1 / (1 - dropout)):
            for layer, rows in done:
                if (above := layer + 1) < layers:
                    torch.addmm(biases[above], outputs[layer, rows], input_weights[above].T, out=gates[above, rows])
        ctx.packing, ctx.dropout = packing, dropout
        ctx.save_for_backward(x, gates, cells, outputs, previous, keep, recurrent, *input_weights)
        return packing.unpack(outputs[-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, cells, outputs, previous, keep, recurrent, *input_weights = ctx.saved_tensors
        packing, grad_gates, grad_outputs = ctx.packing, torch.empty_like(gates), torch.empty_like(outputs)
        packing.pack(grad, out=grad_outputs[-1, :-1])
        wavefront = _Wavefront(False, packing, gates, recurrent)
        grad_cells = cells.new_empty(len(cells), wavefront.tiles * wavefront.tiling.rows, cells.shape[2])
        for done in wavefront.launches(grad_gates, gates, cells, grad_outputs, grad_cells, keep, 1 / (1 - ctx.dropout)):
            for layer, rows in done:
                if layer:
                    torch.mm(grad_gates[layer, rows], input_weights[layer], out=grad_outputs[layer - 1, rows])

        grad_x, grad_weights = None, []
        if ctx.needs_input_grad[0]:
            grad_x = x.new_empty(packing.rows + 1, x.shape[1])
            torch.mm(grad_gates[0, :-1], input_weights[0], out=grad_x[:-1])
            grad_x = packing.unpack(grad_x)
        later = slice(packing.running, packing.rows)  # the first step has no previous output
        for layer, grad_gate in enumerate(grad_gates[:, :-1]):
            grad_bias = grad_gate.sum(0, dtype=torch.float32)
            grad_input = _grad_weight(grad_gate, outputs[layer - 1, :-1] if layer else x)
            grad_weights += [grad_input, _grad_weight(grad_gate[later], previous[layer, later]), grad_bias, grad_bias]
        return grad_x, None, None, None, *grad_weights


def _widened(weights: LayerWeights, extra: int, extra_inputs: int) -> list[Tensor]:
    """With `extra` more units, whose weights and outputs are all 0."""
    pads = (0, extra_inputs, 0, extra), (0, extra, 0, extra), (0, extra), (0, extra)
    return [F.pad(x.unflatten(0, (4, -1)), pad).flatten(0, 1) for x, pad in zip(weights, pads, strict=True)]


def run(x: Tensor, lengths: Tensor, layers: Sequence[LayerWeights], dropout: float) -> Tensor:
    dtype, width, device = layers[0].weight_hh.dtype, layers[0].weight_hh.shape[1], x.device
    if dtype == torch.float64:
        raise ValueError("the GPU's LSTM has no float64: use float32, or the CPU")
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    weights, extra = list[Tensor](), -width % ALIGNMENT
    for index, layer in enumerate(layers):
        weights += _widened(layer, extra, extra if index else 0) if extra else layer
    with torch.autocast(device.type, enabled=False):
        outputs = _Stack.apply(x, Packing(lengths, x.shape[1], device), dropout, dtype, *weights)
    return outputs[..., :width] if extra else outputs
