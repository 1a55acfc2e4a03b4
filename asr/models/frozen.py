"""Finds the frozen parts of a model, and lets its encoder start from their stored output."""

import copy
from functools import partial
from typing import NoReturn

import torch.nn.functional as F
from torch import Tensor, nn

from asr.errors import UserError
from asr.models.encoders.base import Encoder


def frozen_names(model: nn.Module) -> set[str]:
    """Return the names of the parameters that training leaves as they are."""
    return {name for name, param in model.named_parameters(remove_duplicate=False) if not param.requires_grad}


def copy_sharing_frozen(model: nn.Module) -> nn.Module:
    """Return a copy of the model that holds the very same frozen parameters, which so take no further memory."""
    return copy.deepcopy(model, {id(param): param for param in model.parameters() if not param.requires_grad})


def _is_frozen(module: nn.Module) -> bool:
    return not any(param.requires_grad for param in module.parameters())


def _encoder_of(model: nn.Module) -> Encoder | None:
    encoder = getattr(model, "encoder", None)
    return encoder if isinstance(encoder, Encoder) else None


def obstacle_to_storing(model: nn.Module) -> str | None:
    """Return why the model has no `FrozenBottom`, or None if it has one."""
    encoder = _encoder_of(model)
    if encoder is None:
        return "this model has no encoder apart from its head"
    if hasattr(encoder, "initial_state"):
        return "the output of a streaming encoder depends on its chunks"
    if _is_frozen(encoder):
        return None
    if not hasattr(encoder, "forward_from"):
        return f"a {type(encoder).__name__} can be cached only as a whole, and a part of it learns"
    blocks = encoder.list_blocks()
    above_first = {id(param) for block in blocks[1:] for param in block.parameters()}
    if any(param.requires_grad and id(param) not in above_first for param in encoder.parameters()):
        return "the encoder's lowest layers learn"
    return None


class FrozenBottom:
    """The part of a model from its input up to the first block that learns, or else to the end of its encoder.

    Attributes:
        encoder: The model's encoder.
        blocks: The number of the encoder's blocks that belong to this part, or None if the whole encoder does.
    """

    def __init__(self, model: nn.Module) -> None:
        encoder = _encoder_of(model)
        assert encoder is not None and obstacle_to_storing(model) is None
        self.encoder = encoder
        learning = (number for number, block in enumerate(encoder.list_blocks()) if not _is_frozen(block))
        self.blocks = next(learning, None)

    def tensors(self) -> dict[str, Tensor]:
        """Return the weights and statistics on which this part's output depends."""
        above = set() if self.blocks is None else set(self.encoder.list_blocks()[self.blocks :])
        prefixes = tuple(f"{name}." for name, module in self.encoder.named_modules() if module in above)
        return {name: value for name, value in self.encoder.state_dict().items() if not name.startswith(prefixes)}

    def __call__(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return this part's output and its lengths, as in evaluation mode. It works after `skip` too."""
        encoder = copy.copy(self.encoder)
        for name in _replacements(encoder, self.blocks):
            vars(encoder).pop(name, None)
        encoder.eval()
        try:
            if self.blocks is None:
                return encoder(features, lengths)
            return encoder.forward_to(features, lengths, self.blocks)  # type: ignore[operator]
        finally:
            self.encoder.train(self.encoder.training)

    def skip(self) -> None:
        """Have the model, and any later copy of it, take this part's output in place of features."""
        vars(self.encoder).update(_replacements(self.encoder, self.blocks))


def _replacements(encoder: Encoder, blocks: int | None) -> dict[str, object]:
    """Return the methods of an encoder that starts after its first blocks. Its parameters keep their names."""
    return {
        "forward": partial(_forward_from, encoder, blocks),
        "forward_with_middle": _refuse_middle,
        "output_lengths": _same_lengths,
    }


def _forward_from(encoder: Encoder, blocks: int | None, x: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    if x.shape[1] == 0:  # the heads need at least one frame, if only of padding
        x = F.pad(x, (0, 0, 0, 1))
    if blocks is not None:
        x = encoder.forward_from(x, frames, blocks)  # type: ignore[operator]
    return x, frames


def _same_lengths(lengths: Tensor) -> Tensor:
    return lengths


def _refuse_middle(features: Tensor, lengths: Tensor) -> NoReturn:
    raise UserError(
        "loss.intermediate_weight needs the output of a middle layer, which train.cache_frozen skips. "
        "Set loss.intermediate_weight=0 or train.cache_frozen=false."
    )
