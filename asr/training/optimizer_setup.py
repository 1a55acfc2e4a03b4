"""Builds a model's optimizer from the `optim` section of a run's settings."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from asr.errors import UserError, check_choice, some, suggestion
from asr.optim import NaturalGradientSgd, Pipeline, Wrapped


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimizer, how the loss is normalised for it, and any parameters that get arguments of their own.

    Attributes:
        optimizer_class: The class that `optim._target_` names. One from outside `asr.optim` is wrapped, so that it
            gets the same bounds and the same report.
        arguments: The keyword arguments of that class, such as `lr`, and the bounds.
        loss_per: What the summed loss of a step is divided by: its encoder frames for `frame`, its utterances for
            `utterance`, or nothing for `sum`.
        groups: Parameter groups, each under a label of your choice. A group has `match`, a pattern of parameter names
            such as `*.bias`, and the arguments in which it differs. A parameter joins the first group that matches.
            With `rule`, which is `adam`, `lamb`, `sgd`, `muon` or `scaled_adam`, a group has an update rule of its own.
    """

    optimizer_class: type[torch.optim.Optimizer]
    arguments: dict[str, Any]
    loss_per: str = "frame"
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("loss_per", self.loss_per, "frame", "utterance", "sum")
        for label, group in self.groups.items():
            if not isinstance(group.get("match"), str):
                raise UserError(f"groups.{label}.match is missing: give a pattern of parameter names, such as '*.bias'")
        # Built once on stand-ins, so that a wrong value fails before any work.
        trial = self._construct([{"params": [("layer.weight", torch.zeros(1, 1))]}])
        for label, group in self.groups.items():
            try:
                trial.add_param_group({"params": [(f"{label}.weight", torch.zeros(1, 1))], **_own_arguments(group)})
            except ValueError as error:
                raise UserError(f"groups.{label}.{error}") from None

    def check_layout(self, layout: str) -> None:
        """Raise `UserError` if the optimizer cannot work under this `parallel.layout`."""
        if issubclass(self.optimizer_class, NaturalGradientSgd) and layout not in ("single", "ddp"):
            raise UserError(
                f"parallel={layout} splits layers over ranks, and natural gradient needs each layer whole. Use "
                "parallel=ddp, or another optim."
            )

    def build(self, named_parameters: Iterable[tuple[str, nn.Parameter]], model: nn.Module | None = None) -> Pipeline:
        """Return the optimizer for these parameters. Its first group holds those that no pattern matches.

        Natural gradient preconditions only those that it finds in the layers of `model`.
        """
        named = list(named_parameters)
        members = defaultdict(list)
        for name, param in named:
            members[self._group_of(name)].append((name, param))
        groups = [{"params": members[None]}] if members[None] else []
        for label, group in self.groups.items():
            if not members[label]:
                names = [name for name, _ in named]
                hint = suggestion(group["match"], names) or f" The names are like {some(names)}."
                raise UserError(
                    f"optim.groups.{label}.match='{group['match']}' fits no parameter that is still without a "
                    f"group.{hint}"
                )
            groups.append({"params": members[label], **_own_arguments(group)})
        return self._construct(groups, model)

    def _group_of(self, parameter_name: str) -> str | None:
        for label, group in self.groups.items():
            if fnmatchcase(parameter_name, group["match"]):
                return label
        return None

    def _construct(self, groups: list[dict[str, Any]], model: nn.Module | None = None) -> Pipeline:
        if issubclass(self.optimizer_class, NaturalGradientSgd):
            return self.optimizer_class(nn.Module() if model is None else model, params=groups, **self.arguments)
        if issubclass(self.optimizer_class, Pipeline):
            return self.optimizer_class(groups, **self.arguments)
        try:
            return Wrapped(groups, self.optimizer_class, **self.arguments)
        except UserError:
            raise
        except (ValueError, RuntimeError) as error:
            raise UserError(f"_target_: {self.optimizer_class.__name__} refuses its settings: {error}") from None


def _own_arguments(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "match"}
