"""From the `optim` settings and a model to an optimizer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from asr.errors import UserError, check_choice, some, suggestion
from asr.optim import Pipeline, Wrapped


@dataclass(frozen=True)
class OptimizerSettings:
    optimizer_class: type[torch.optim.Optimizer]
    arguments: dict[str, Any]
    loss_per: str = "frame"  # what the summed loss is divided by: "frame", "utterance", or "sum" for nothing
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)  # label -> `match` (a glob) and own arguments

    def __post_init__(self) -> None:
        check_choice("loss_per", self.loss_per, "frame", "utterance", "sum")
        for label, group in self.groups.items():
            if not isinstance(group.get("match"), str):
                raise UserError(f"groups.{label}.match is missing: give a pattern of parameter names, such as '*.bias'")
        # Built once on stand-ins, so that a wrong value fails before any work.
        usual = self._construct([{"params": [("layer.weight", torch.zeros(1, 1))]}])
        for label, group in self.groups.items():
            try:
                usual.add_param_group({"params": [(f"{label}.weight", torch.zeros(1, 1))], **_own_arguments(group)})
            except ValueError as error:
                raise UserError(f"groups.{label}.{error}") from None

    def build(self, named_parameters: Iterable[tuple[str, nn.Parameter]]) -> Pipeline:
        """A parameter joins the first group whose pattern fits its name."""
        members, named = defaultdict(list), list(named_parameters)
        for name, param in named:
            label = next((label for label, group in self.groups.items() if fnmatchcase(name, group["match"])), None)
            members[label].append((name, param))
        for label in self.groups.keys() - members.keys():
            pattern, names = self.groups[label]["match"], [name for name, _ in named]
            hint = suggestion(pattern, names) or f" The names are like {some(names)}."
            raise UserError(
                f"optim.groups.{label}.match='{pattern}' fits no parameter that is still without a group.{hint}"
            )
        own = {label: _own_arguments(group) for label, group in self.groups.items()}
        return self._construct(
            [{"params": members[key], **own.get(key or "", {})} for key in (None, *own) if members[key]]
        )

    def _construct(self, groups: list[dict[str, Any]]) -> Pipeline:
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
