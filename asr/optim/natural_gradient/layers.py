"""Finds the layers of a model that can be preconditioned, and says where each one's rows come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True, eq=False)
class Layer:
    """A module whose weight and bias form one matrix [W b], with a row for each output.

    Attributes:
        name: The module's name in the model.
        module: The module.
        weight: Its weight.
        bias: Its bias, if it has one that is being trained.
        by_frames: Whether the preconditioners follow the module's inputs and output derivatives, frame by frame.
            If not, they follow the rows and the columns of the gradient itself, as in Kaldi's 2-D convolution.
        rank_in: The rank of the estimate for the inputs.
        rank_out: The rank of the estimate for the outputs.
    """

    name: str
    module: nn.Module
    weight: Tensor
    bias: Tensor | None
    by_frames: bool
    rank_in: int
    rank_out: int

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of [W b]."""
        return len(self.weight), self.weight.shape[1:].numel() + (self.bias is not None)


def find_layers(model: nn.Module, group_of: Mapping[int, dict[str, Any]]) -> list[Layer]:
    """Return the layers to precondition. `group_of` has the parameter group of each trained tensor, by its id."""
    layers = []
    unclaimed = dict(group_of)  # a tensor that several modules share belongs to the first
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        is_matrix = isinstance(module, nn.Linear) or (isinstance(module, _CONVOLUTIONS) and module.groups == 1)
        if not is_matrix or id(own.get("weight")) not in unclaimed or not own["weight"].numel():
            continue
        weight = own["weight"]
        group = unclaimed.pop(id(weight))
        has_bias = unclaimed.pop(id(own.get("bias")), None) is not None and own["bias"].requires_grad
        by_frames = _shows_its_frames(module)
        # Kaldi counts the bias among the inputs only in its 2-D convolution.
        inputs = weight.shape[1:].numel() + (has_bias and not by_frames)
        rank_in = min(group["rank_in"], (inputs + 1) // 2)
        rank_out = min(group["rank_out"], (len(weight) + 1) // 2)
        layers.append(Layer(name, module, weight, own["bias"] if has_bias else None, by_frames, rank_in, rank_out))
    return layers


def _shows_its_frames(module: nn.Module) -> bool:
    """Return whether the module is used by calling it, and is known to multiply each frame by its weight."""
    # This class is the output layer of nn.MultiheadAttention, which never calls it.
    is_bypassed = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    is_bypassed |= getattr(module, "used_without_calling", False)
    return not is_bypassed and type(module).forward in (nn.Linear.forward, nn.Conv1d.forward)
