"""Preconditions the gradients of several layers of one shape at once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from asr.optim.natural_gradient.layers import Layer
from asr.optim.natural_gradient.preconditioner import Preconditioners

_GRADIENT_HISTORY = 4  # updates; Kaldi's num-minibatches-history


class Stack:
    """Layers that agree in their shape, ranks and dtype, with the preconditioners of their inputs and outputs."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.by_frames = layers[0].by_frames
        self._create_preconditioners()

    def _create_preconditioners(self) -> None:
        first = self.layers[0]
        self._placement = first.weight.device, first.weight.dtype
        self._like = first.weight.new_zeros((), dtype=torch.promote_types(first.weight.dtype, torch.float32))
        outputs, inputs = first.shape
        history = None if self.by_frames else _GRADIENT_HISTORY
        self.inputs = Preconditioners(len(self.layers), first.rank_in, inputs, self._like, history)
        self.outputs = Preconditioners(len(self.layers), first.rank_out, outputs, self._like, history)

    def follow_weights(self) -> None:
        """Take the estimates to the weights' device and dtype, if those have changed."""
        weight = self.layers[0].weight
        if (weight.device, weight.dtype) != self._placement:
            inputs = self.inputs.states()
            outputs = self.outputs.states()
            self._create_preconditioners()
            self.inputs.load_states(inputs)
            self.outputs.load_states(outputs)

    @classmethod
    def all_of(cls, layers: Iterable[Layer]) -> list["Stack"]:
        """Sort the layers into stacks."""
        alike = defaultdict(list)
        for layer in layers:
            kind = layer.shape, layer.bias is None, layer.by_frames, layer.rank_in, layer.rank_out, layer.weight.dtype
            alike[kind].append(layer)
        return [cls(members) for members in alike.values()]

    def precondition(self, gradients: Mapping[int, Tensor], factor: Tensor, for_update: bool) -> dict[int, Tensor]:
        """Return these layers' gradients, times `factor` and preconditioned. Both mappings go by the parameter's id.

        The derivatives G and the inputs X give the gradient GᵀX, so ĜᵀX̂ is that matrix, damped from both sides.
        With `for_update`, a preconditioner that has got its first rows starts from them.
        """
        matrices = self._matrices(gradients).mul_(factor)
        if not self.by_frames:
            self._add_as_rows(self.inputs, matrices, gradients, for_update)
        if for_update:
            self.inputs.start()
        matrices = self.inputs.damp_rows(matrices)
        if not self.by_frames:
            self._add_as_rows(self.outputs, matrices.mT, gradients, for_update)
        if for_update:
            self.outputs.start()
        matrices = self.outputs.damp_columns(matrices)
        gains = (self.inputs.gains() * self.outputs.gains()).to(matrices.dtype)
        return self._by_parameter(matrices, gains)

    def _matrices(self, gradients: Mapping[int, Tensor]) -> Tensor:
        """Return a copy of the gradients of all [W b], with zeros for any that is missing."""

        def stacked(params: list[Tensor]) -> Tensor:
            own = [gradients[id(param)] if id(param) in gradients else torch.zeros_like(param) for param in params]
            return torch.stack([gradient.reshape(len(gradient), -1) for gradient in own]).to(self._like.dtype)

        weights = stacked([layer.weight for layer in self.layers])
        biases = [layer.bias for layer in self.layers if layer.bias is not None]
        return torch.cat([weights, stacked(biases)], 2) if biases else weights

    def _add_as_rows(
        self, side: Preconditioners, matrices: Tensor, gradients: Mapping[int, Tensor], for_update: bool
    ) -> None:
        every_row = matrices.new_ones(matrices.shape[1], dtype=torch.bool)
        for member, layer in enumerate(self.layers):
            if id(layer.weight) in gradients:
                side.add(member, matrices[member], every_row, for_update)

    def _by_parameter(self, matrices: Tensor, gains: Tensor) -> dict[int, Tensor]:
        parts = {}
        if self.layers[0].bias is not None:
            biases = matrices[..., -1] * gains[:, None]
            parts = {id(layer.bias): bias for layer, bias in zip(self.layers, biases, strict=True)}
            matrices = matrices[..., :-1]
        for layer, weight in zip(self.layers, matrices * gains[:, None, None], strict=True):
            parts[id(layer.weight)] = weight.reshape(layer.weight.shape)
        return parts

    def clear(self, member: int | None = None) -> None:
        """Forget the rows of one layer, or of all."""
        self.inputs.clear(member)
        self.outputs.clear(member)
