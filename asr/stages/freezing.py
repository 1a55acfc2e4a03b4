"""Freezes the layers that `train.freeze` and `train.tune_layers` name."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from asr.errors import UserError, some, suggestion
from asr.models.blocks import blocks_of
from asr.models.layers import MaskedBatchNorm
from asr.training.settings import ALL_LAYERS, TrainSettings


def tensors_to_freeze(model: nn.Module, settings: TrainSettings) -> set[str]:
    """Return the names of the parameters and the running statistics that training must leave as they are."""
    frozen = matching(model, settings.freeze)
    if settings.tune_layers not in (None, ALL_LAYERS):
        frozen |= _below_top_layers(model, int(settings.tune_layers))
    if frozen >= dict(model.named_parameters()).keys():
        raise UserError("train.freeze fits every parameter, so nothing could be learnt. Leave some layers out.")
    return frozen


def matching(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    """Return the names of the tensors that match any pattern, or that lie in a module that does."""
    frozen = set()
    for pattern in patterns:
        names = {name for name in model.state_dict() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not names:
            layers = list(dict.fromkeys(name.rpartition(".")[0] for name, _ in model.named_parameters()))
            hint = suggestion(pattern, layers) or f" The layers are {some(layers, 12)}."
            raise UserError(f"train.freeze: '{pattern}' fits no layer.{hint}")
        frozen |= names
    return frozen


def _below_top_layers(model: nn.Module, count: int) -> set[str]:
    """Return the names of all of the encoder's tensors but those of its top `count` blocks."""
    encoder = getattr(model, "encoder", None)
    if not isinstance(encoder, nn.Module):
        raise UserError("train.tune_layers: this model has no encoder apart from its head. Use train.freeze.")
    blocks = blocks_of(encoder)
    if count > len(blocks):
        raise UserError(
            f"train.tune_layers={count}: the encoder has {len(blocks)} layers. Give at most that, or {ALL_LAYERS}."
        )
    top = set(blocks[len(blocks) - count :])
    learning = tuple(f"{name}." for name, module in model.named_modules() if module in top)
    return {name for name in encoder.state_dict(prefix="encoder.") if not name.startswith(learning)}


def hold(model: nn.Module, frozen: Collection[str]) -> None:
    """Keep these parameters, and these running statistics of normalisation layers, as they are."""
    for name, param in model.named_parameters():
        if name in frozen:
            param.requires_grad_(False)
    for name, module in model.named_modules():
        if f"{name}.running_mean" not in frozen:
            continue
        if isinstance(module, MaskedBatchNorm):
            module.frozen = True
        else:
            module.register_forward_pre_hook(_use_running_statistics)


def _use_running_statistics(norm: nn.Module, inputs: Any) -> None:
    """Put a normalisation layer into evaluation mode before each call, since `model.train()` would undo it."""
    norm.training = False
