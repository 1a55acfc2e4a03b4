"""Muon for a model's matrices, with Adam for its other tensors."""

import math
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from asr.errors import SettingError, check_choice, check_range
from asr.ops.update import tables
from asr.optim._newton_schulz import orthogonalized
from asr.optim._rule import Alike, Rule
from asr.optim.adam import AdamRule, check_adam_settings
from asr.optim.pipeline import Pipeline
from asr.parallel import shards


class AdamW(AdamRule):
    """The rule of the tensors that Muon does not treat as matrices."""


_ADAM = AdamW()


class Muon(Pipeline):
    """torch's Muon for matrices and convolution kernels, and AdamW for other tensors. All bounds are off by default.

    A matrix's direction is its momentum with all singular values set to about 1. A convolution's kernel counts as a
    matrix with a row for each output channel. Scalars, vectors and kernels with one input or output channel, which
    include depthwise ones, get AdamW with the same learning rate and weight decay.

    Args:
        params: The parameters, named parameters or parameter groups, as for any torch optimizer.
        lr: The learning rate. In a recipe, this is the schedule's peak.
        weight_decay: This times the weights is added to the direction, as in AdamW.
        momentum: The decay of the running mean of a matrix's gradient.
        nesterov: Whether Nesterov's momentum is used.
        adjust_lr_fn: How a matrix's shape scales its step. `original`, or null, multiplies it by the root of rows
            divided by columns, if that is above 1. `spectral_unclamped` always does so. `match_rms_adamw` makes it
            about as large as AdamW's, so that one learning rate suits both kinds of tensors.
        adam_for: Patterns for the names of matrices that get AdamW too, such as embeddings and output layers.
        betas: The decay of AdamW's running means of the gradient and of its square.
        eps: This is added to the root of AdamW's mean square, so that it can be divided by.
        ns_steps: The number of Newton-Schulz iterations that orthogonalise a matrix.
        ns_coefficients: The coefficients of the first, third and fifth power in each iteration.
        ns_eps: A matrix is divided by its norm before the iterations, or by this if it is larger. torch calls it `eps`.
        ns_precision: The precision of the iterations: `bf16` as in torch, or `float32`.
        **bounds: The bounds of `Pipeline`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        adjust_lr_fn: str | None = None,
        adam_for: tuple[str, ...] = (),
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        ns_steps: int = 5,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        ns_eps: float = 1e-7,
        ns_precision: str = "bf16",
        **bounds: Any,
    ) -> None:
        muon = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, adjust_lr_fn=adjust_lr_fn)
        iteration = dict(ns_steps=ns_steps, ns_coefficients=ns_coefficients, ns_eps=ns_eps, ns_precision=ns_precision)
        adam = dict(adam_for=adam_for, betas=betas, eps=eps, bias_correction=True)
        super().__init__(params, {**muon, **iteration, **adam}, **bounds)

    def check(self, group: dict[str, Any]) -> None:
        super().check(group)
        check_adam_settings(group)
        check_range("momentum", group["momentum"], 0, 1, below=True)
        if group["adjust_lr_fn"] is not None:
            check_choice("adjust_lr_fn", group["adjust_lr_fn"], "original", "match_rms_adamw", "spectral_unclamped")
        check_range("ns_steps", group["ns_steps"], 1, 99)
        check_range("ns_eps", group["ns_eps"], 0, above=True)
        check_choice("ns_precision", group["ns_precision"], "bf16", "float32")
        if len(group["ns_coefficients"]) != 3 or not all(map(math.isfinite, group["ns_coefficients"])):
            raise SettingError("ns_coefficients", group["ns_coefficients"], "three finite numbers")
        if isinstance(group["adam_for"], str):
            raise SettingError("adam_for", group["adam_for"], "a list of patterns")

    def _check_group(self, group: dict[str, Any]) -> None:
        if group["adam_for"] and group["params"] and "param_names" not in group:
            raise SettingError("adam_for", group["adam_for"], "empty, unless you pass model.named_parameters()")

    def init(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return {"momentum_buffer": torch.zeros_like(weight)}

    def _rule_for(self, param: Tensor, name: str, group: dict[str, Any]) -> Rule:
        is_matrix = param.dim() == 2 or (param.dim() > 2 and min(param.shape[:2]) > 1)
        is_excepted = any(fnmatchcase(name, pattern) for pattern in group["adam_for"])
        return self if is_matrix and param.numel() and not is_excepted else _ADAM

    def _many_directions(self, alike: Alike, finite: Tensor) -> list[Tensor]:
        group = alike.group
        momentum = group["momentum"]
        share = finite.to(alike.weights[0]) * (1 - momentum)
        updates = []
        for gradient, state, param in zip(alike.gradients, alike.states, alike.params, strict=True):
            buffer = state["momentum_buffer"].lerp_(gradient, share)
            update = gradient.lerp_(buffer, momentum) if group["nesterov"] else buffer
            updates.append(shards.whole(shards.from_part(update, param)).flatten(1))

        directions = alike.gradients  # their memory is free again
        for direction, matrix, param in zip(directions, _orthogonalize(updates, group), alike.params, strict=True):
            direction.copy_(shards.own_part(matrix.reshape(param.shape), param))
        torch._foreach_mul_(directions, [_shape_factor(group["adjust_lr_fn"], *update.shape) for update in updates])
        if group["weight_decay"]:
            torch._foreach_add_(directions, alike.weights, alpha=group["weight_decay"])
        return directions

    def _describe(self, group: dict[str, Any], **rule: float) -> tables.Group:
        return super()._describe(group, saturation=1e19)

    def _adopt(self, saved_group: dict[str, Any]) -> dict[str, Any]:
        group = dict(saved_group)
        if "ns_steps" in group and "ns_eps" not in group:  # saved by torch's Muon
            group["ns_eps"] = group.pop("eps")
        return group


def _orthogonalize(matrices: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
    """Orthogonalise each matrix. A GPU takes all of one shape at once, and a CPU one by one, so each stays in cache."""
    settings = group["ns_coefficients"], group["ns_steps"], group["ns_eps"], group["ns_precision"] == "bf16"
    if matrices[0].device.type == "cpu":
        return [orthogonalized(matrix, *settings) for matrix in matrices]
    places_by_shape = defaultdict(list)
    for place, matrix in enumerate(matrices):
        places_by_shape[matrix.shape].append(place)
    results: dict[int, Tensor] = {}
    for places in places_by_shape.values():
        stack = orthogonalized(torch.stack([matrices[place] for place in places]), *settings)
        results.update(zip(places, stack, strict=True))
    return [results[place] for place in range(len(matrices))]


def _shape_factor(adjust_lr_fn: str | None, rows: int, columns: int) -> float:
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    if adjust_lr_fn == "spectral_unclamped":
        return math.sqrt(rows / columns)
    return math.sqrt(max(1, rows / columns))
