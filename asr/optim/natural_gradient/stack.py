"""Preconditions the gradients of several layers of one shape at once.

On a small model the number of torch calls sets the cost, so the buffers and their views are made only once.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from asr.optim.natural_gradient.frame_sums import add_frame_sums
from asr.optim.natural_gradient.layers import Layer
from asr.optim.natural_gradient.preconditioner import Preconditioners
from asr.optim.natural_gradient.rows import Rows

_GRADIENT_HISTORY = 4  # updates; Kaldi's num-minibatches-history


class Stack:
    """Layers that agree in their shape, ranks and dtype, with the preconditioners of their inputs and outputs.

    Attributes:
        dtype: The dtype that they are computed in, which is at least float32.
    """

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.by_frames = layers[0].by_frames
        self._has_bias = layers[0].bias is not None
        self._params = [layer.weight for layer in layers] + [layer.bias for layer in layers if layer.bias is not None]
        self._allocate()

    @classmethod
    def all_of(cls, layers: Iterable[Layer]) -> list["Stack"]:
        """Sort the layers into stacks."""
        alike = defaultdict(list)
        for layer in layers:
            kind = layer.shape, layer.bias is None, layer.by_frames, layer.rank_in, layer.rank_out, layer.weight.dtype
            alike[kind].append(layer)
        return [cls(members) for members in alike.values()]

    def _allocate(self) -> None:
        first = self.layers[0]
        count = len(self.layers)
        outputs, inputs = first.shape
        self._placement = first.weight.device, first.weight.dtype
        self.dtype = torch.promote_types(first.weight.dtype, torch.float32)
        self._matrices = first.weight.new_empty(count, outputs, inputs, dtype=self.dtype)  # each is [W b]
        self._parts = [self._matrices[..., :-1], self._matrices[..., -1:]] if self._has_bias else [self._matrices]
        self._results = [part.contiguous().clone() if self._has_bias else part for part in self._parts]
        self._part_of_param = self._like_params(self._parts)
        self._result_of_param = dict(zip(map(id, self._params), self._like_params(self._results), strict=True))

        self._totals = self._matrices.new_zeros(count, 2, 3, dtype=torch.float64)
        self._totals_of_layer = self._totals.flatten(1).unbind()
        _, self._whole_squares, self._removed_squares = self._totals.split(1, 2)
        history = None if self.by_frames else _GRADIENT_HISTORY
        self.inputs = Preconditioners(self._totals[:, 0], first.rank_in, inputs, self.dtype, history)
        self.outputs = Preconditioners(self._totals[:, 1], first.rank_out, outputs, self.dtype, history)

    def _like_params(self, parts: list[Tensor]) -> list[Tensor]:
        members = [member for part in parts for member in part]
        return [member.view(param.shape) for member, param in zip(members, self._params, strict=True)]

    def follow_weights(self) -> None:
        """Take the estimates to the weights' device and dtype, if those have changed."""
        weight = self.layers[0].weight
        if (weight.device, weight.dtype) != self._placement:
            inputs = self.inputs.states()
            outputs = self.outputs.states()
            self._allocate()
            self.inputs.load_states(inputs)
            self.outputs.load_states(outputs)

    def add_frames(self, member: int, inputs: Rows, derivatives: Rows, real: Tensor | None, for_update: bool) -> None:
        """Add a layer's frames to its sums. Without a mask of the `real` ones, they are those with a derivative."""
        probed_inputs = self.inputs.probe(member, inputs)
        probed_derivatives = self.outputs.probe(member, derivatives)
        real = add_frame_sums(self._totals_of_layer[member], probed_inputs, probed_derivatives, self._has_bias, real)
        if for_update:
            self.inputs.add_product(member, probed_inputs, real)
            self.outputs.add_product(member, probed_derivatives, real)

    def frame_count(self, member: int) -> int:
        """Return the number of frames in a layer's sums. This waits for a GPU."""
        return int(self._totals[member, 0, 0])

    def sums(self, for_update: bool) -> list[Tensor]:
        """Return the tensors that hold the sums over frames. Their shapes are the same on every rank."""
        return [self._totals, *self.inputs.products(), *self.outputs.products()] if for_update else [self._totals]

    def precondition(self, gradients: Mapping[int, Tensor], factor: Tensor, for_update: bool) -> dict[int, Tensor]:
        """Return these layers' gradients, times `factor` and preconditioned. Both mappings go by the parameter's id.

        The derivatives G and the inputs X give the gradient GᵀX, so ĜᵀX̂ is that matrix, damped from both sides.
        With `for_update`, a preconditioner that has got its first rows starts from them. The next call overwrites
        the result.
        """
        given = [gradients[id(param)] if id(param) in gradients else torch.zeros_like(param) for param in self._params]
        torch._foreach_copy_(self._part_of_param, given)
        matrices = self._matrices
        if not self.by_frames:  # its estimates follow these matrices; for the others, the factor can wait for the gains
            matrices.mul_(factor)
        with_gradient = [member for member, layer in enumerate(self.layers) if id(layer.weight) in gradients]
        for side, rows in (self.inputs, matrices), (self.outputs, matrices.mT):
            if not self.by_frames:
                side.add_matrices(rows, with_gradient, for_update)
            if for_update:
                side.start()
            side.damp_(rows)
        gains = self._gains().mul_(factor) if self.by_frames else self._gains()
        gains = gains.to(self.dtype)
        for part, result in zip(self._parts, self._results, strict=True):
            torch.mul(part, gains, out=result)
        return self._result_of_param

    def _gains(self) -> Tensor:
        """Return each layer's ‖X‖ ‖G‖ / (‖X̂‖ ‖Ĝ‖). It is 1 without rows, and NaN if they were not finite."""
        whole = self._whole_squares + torch.finfo(torch.float64).tiny
        kept = (whole - self._removed_squares).div_(whole).clamp_(min=torch.finfo(self.dtype).eps)
        return kept.prod(1, keepdim=True).rsqrt_()

    def clear(self, member: int | None = None) -> None:
        """Forget the rows of one layer, or of all."""
        (self._totals if member is None else self._totals[member]).zero_()
        self.inputs.drop_products(member)
        self.outputs.drop_products(member)
