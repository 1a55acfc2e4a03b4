"""An LSTM stack on a GPU. Everything but the recurrence is a large cuBLAS product.

One layer's step is too little work for a whole GPU, so the layers run together, each a chunk of steps behind the
one below it. Between two launches, cuBLAS carries the finished chunks from layer to layer.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from asr.ops._triton import describe_card
from asr.ops.lstm import LayerWeights
from asr.ops.lstm.gpu_steps import COUNTER_STRIDE, backward_steps, forward_steps
from asr.ops.lstm.gpu_tiles import TILE_CANDIDATES, Tile, default_tiles, tiles_for, usable_tiles, using_tiles
from asr.ops.lstm.packing import Packing

__all__ = ["TILE_CANDIDATES", "default_tiles", "run", "usable_tiles", "using_tiles"]

CHUNK = 32  # steps
ALIGNMENT = 128  # every tile divides a width that is a multiple of this


class _Wavefront:
    """Makes the launches of one direction. At tick k, layer l works on chunk k - l."""

    def __init__(self, forward: bool, tile: Tile, packing: Packing, gates: Tensor, weights: Tensor) -> None:
        self.forward = forward
        self.tile = tile
        self.packing = packing
        self.chunks = packing.chunks(CHUNK)
        self.layers, self.rows, gate_width = gates.shape
        self.width = gate_width // 4
        self.row_tiles = triton.cdiv(packing.running, tile.rows)
        if forward:  # the four gates of a tile's units side by side
            weights = weights.view(self.layers, 4, -1, tile.units, self.width).transpose(1, 2).flatten(0, 3)
        else:
            weights = weights.mT.flatten(0, 1)
        self.weights = weights.contiguous()
        self.tickets = gates.new_zeros(len(self.chunks) + self.layers - 1, dtype=torch.int32)
        self.finished = self.tickets.new_zeros(self.layers, packing.steps, self.row_tiles, COUNTER_STRIDE.value)
        self.most_programs = describe_card(gates.device).multiprocessors * tile.programs

    def launches(self, *arguments: Any) -> Iterator[list[tuple[int, slice]]]:
        """Launch the kernel for each tick, and after each launch yield the layers that it advanced, with their rows."""
        tile = self.tile
        starts = self.packing.starts
        kernel = forward_steps if self.forward else backward_steps
        ticks = range(len(self.tickets))
        for tick in ticks if self.forward else reversed(ticks):
            layers = range(max(0, tick + 1 - len(self.chunks)), min(tick + 1, self.layers))
            earliest_step = (tick - layers[-1]) * CHUNK
            busy_tiles = triton.cdiv(starts[earliest_step + 1] - starts[earliest_step], tile.rows)
            tasks_per_step = len(layers) * busy_tiles * self.width // tile.units
            kernel[min(tasks_per_step, self.most_programs),](
                self.weights, *arguments, self.packing.device_starts, self.tickets, self.finished,
                self.rows, self.packing.steps, self.row_tiles, tick, layers[0], len(layers), busy_tiles, CHUNK,
                self.width, tile.rows, tile.units, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
            yield [(layer, self.chunks[tick - layer]) for layer in layers]


def _grad_weight(grad_gates: Tensor, inputs: Tensor) -> Tensor:
    if inputs.is_cuda and inputs.dtype != torch.float32 and len(inputs):
        return torch.mm(grad_gates.T, inputs, out_dtype=torch.float32)
    return grad_gates.T @ inputs


class _Stack(torch.autograd.Function):
    """Computes all layers. The buffers are (layers, rows + 1, ...), since `Packing.unpack` needs a spare row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packing: Packing, dropout: float, dtype: torch.dtype, *weights: Tensor) -> Tensor:
        layers = len(weights) // 4
        width = weights[1].shape[1]
        tiles = tiles_for(dtype, x.device)
        x = packing.pack(x).to(dtype)
        input_weights = [weight.to(dtype) for weight in weights[::4]]
        recurrent = torch.stack(weights[1::4]).to(dtype)
        biases = (torch.stack(weights[2::4]) + torch.stack(weights[3::4])).to(dtype).unbind()
        gates = x.new_empty(layers, packing.rows + 1, 4 * width)
        outputs = x.new_empty(layers, packing.rows + 1, width)
        previous = torch.empty_like(outputs)
        cells = torch.empty_like(outputs, dtype=torch.float32)
        keep = torch.empty_like(outputs, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None

        torch.addmm(biases[0], x, input_weights[0].T, out=gates[0, :-1])
        wavefront = _Wavefront(True, tiles.forward, packing, gates, recurrent)
        for advanced in wavefront.launches(previous, gates, cells, outputs, keep, 1 / (1 - dropout)):
            for layer, rows in advanced:
                above = layer + 1
                if above < layers:
                    torch.addmm(biases[above], outputs[layer, rows], input_weights[above].T, out=gates[above, rows])
        ctx.settings = packing, dropout, tiles.backward
        ctx.save_for_backward(x, gates, cells, outputs, previous, keep, recurrent, *input_weights)
        return packing.unpack(outputs[-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, cells, outputs, previous, keep, recurrent, *input_weights = ctx.saved_tensors
        packing, dropout, tile = ctx.settings
        grad_gates = torch.empty_like(gates)
        grad_outputs = torch.empty_like(outputs)
        packing.pack(grad, out=grad_outputs[-1, :-1])
        wavefront = _Wavefront(False, tile, packing, gates, recurrent)
        grad_cells = cells.new_empty(len(cells), wavefront.row_tiles * tile.rows, cells.shape[2])
        for advanced in wavefront.launches(grad_gates, gates, cells, grad_outputs, grad_cells, keep, 1 / (1 - dropout)):
            for layer, rows in advanced:
                if layer:
                    torch.mm(grad_gates[layer, rows], input_weights[layer], out=grad_outputs[layer - 1, rows])

        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = x.new_empty(packing.rows + 1, x.shape[1])
            torch.mm(grad_gates[0, :-1], input_weights[0], out=grad_x[:-1])
            grad_x = packing.unpack(grad_x)
        grad_weights = []
        later = slice(packing.running, packing.rows)  # the first step has no previous output
        for layer, grad_gate in enumerate(grad_gates[:, :-1]):
            grad_input_weight = _grad_weight(grad_gate, outputs[layer - 1, :-1] if layer else x)
            grad_recurrent = _grad_weight(grad_gate[later], previous[layer, later])
            grad_bias = grad_gate.sum(0, dtype=torch.float32)
            grad_weights += [grad_input_weight, grad_recurrent, grad_bias, grad_bias]
        return grad_x, None, None, None, *grad_weights


def _widened(weights: LayerWeights, extra_units: int, extra_inputs: int) -> list[Tensor]:
    """Give a layer more units and inputs, whose weights and outputs are all 0."""
    pads = (0, extra_inputs, 0, extra_units), (0, extra_units, 0, extra_units), (0, extra_units), (0, extra_units)
    return [F.pad(x.unflatten(0, (4, -1)), pad).flatten(0, 1) for x, pad in zip(weights, pads, strict=True)]


def run(x: Tensor, lengths: Tensor, layers: Sequence[LayerWeights], dropout: float) -> Tensor:
    """Return the last layer's outputs (B, T, width), with 0 on padding."""
    dtype = layers[0].weight_hh.dtype
    if dtype == torch.float64:
        raise ValueError("the GPU's LSTM has no float64: use float32, or the CPU")
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    width = layers[0].weight_hh.shape[1]
    extra_units = -width % ALIGNMENT
    weights: list[Tensor] = []
    for index, layer in enumerate(layers):
        weights += _widened(layer, extra_units, extra_units if index else 0) if extra_units else layer
    with torch.autocast(x.device.type, enabled=False):
        outputs = _Stack.apply(x, Packing(lengths, x.shape[1], x.device), dropout, dtype, *weights)
    return outputs[..., :width] if extra_units else outputs
