"""Saying which bounds are in force, and how often each one acted."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asr.errors import some
from asr.optim import Pipeline, SgdMaxChange, StepReport
from asr.optim.pipeline import BOUNDS

_NEARLY_ALWAYS = 0.9
_ENOUGH_STEPS = 20


def _bounds(optimizer: Pipeline) -> tuple[str, ...]:
    return (*BOUNDS, "ratio_min", "ratio_max") if "ratio_max" in optimizer.defaults else BOUNDS


def _is_off(name: str, value: float) -> bool:
    return value <= 0 if name == "ratio_min" else value == math.inf


def describe_bounds(optimizer: Pipeline) -> list[str]:
    """A line for each bound, defaults included, with the tensors that have a value of their own."""
    lines = [f"Bounds in force (a layer is a {optimizer.defaults['layers']}):"]
    for name in _bounds(optimizer):
        usual = optimizer.defaults[name]
        lines.append(f"  {name} = {usual:g}{' (off)' if _is_off(name, usual) else ''}")
        for group in optimizer.param_groups:
            if group[name] != usual:
                lines[-1] += f"; {group[name]:g} for {some(group.get('param_names', ['a group']))}"
    return lines


class BoundTally:
    """Counts the steps on which each bound acted, over the run and after warm-up."""

    def __init__(self, optimizer: Pipeline, warmup_steps: int) -> None:
        self._optimizer, self._warmup_steps = optimizer, warmup_steps
        self._all, self._late = Counter[str](), Counter[str]()  # keys: "steps", "skipped", a bound, "bound/layer"
        self._in_force = [
            name
            for name in _bounds(optimizer)
            if not all(_is_off(name, group[name]) for group in optimizer.param_groups)
        ]

    def add(self, steps: Sequence[int], reports: StepReport) -> None:
        """`reports` is a stack on the CPU, one for each of `steps`."""
        acted = {
            "steps": torch.ones(len(steps), dtype=torch.bool),
            "skipped": reports.skipped,
            "max_grad_value": reports.clamped > 0,
            "max_grad_norm": reports.clip_factor < 1,
            "max_change": reports.model_factor < 1,
        }
        by_layer = {"max_change_per_layer": (reports.layer_names, reports.layer_factor < 1)}
        for name in {"ratio_min", "ratio_max"} & set(self._in_force):
            by_layer[name] = reports.tensor_names, self._at_ratio_bound(name, reports)
        keys = [*acted, *by_layer, *(f"{name}/{layer}" for name, (layers, _) in by_layer.items() for layer in layers)]
        masks = [mask for _, mask in by_layer.values()]
        table = torch.column_stack([*acted.values(), *(mask.any(1) for mask in masks), *masks])
        late = torch.tensor(steps) > self._warmup_steps
        for tally, rows in (self._all, table), (self._late, table[late]):
            tally.update({key: count for key, count in zip(keys, rows.sum(0).tolist(), strict=True) if count})

    def _at_ratio_bound(self, name: str, reports: StepReport) -> Tensor:
        groups = self._optimizer.param_groups
        bound_of = {
            id(param): group[name] if group["weight_decay"] or group["trust_without_decay"] else math.nan
            for group in groups
            for param in group["params"]
        }
        return (reports.trust_ratio == torch.tensor(list(bound_of.values()))) & ~reports.skipped[:, None]

    def counts(self) -> dict[str, Any]:
        acted = {name: {"steps": self._all[name], "layers": _layers(self._all, name)} for name in self._in_force}
        return {"steps": self._all["steps"], "skipped": self._all["skipped"], "acted": acted}

    def summary(self) -> list[str]:
        steps = self._all["steps"]
        lines = [f"Of {steps} steps, {self._all['skipped']} were skipped for a gradient that was not finite."]
        for name in self._in_force:
            lines.append(f"  {name} acted on {self._all[name]} ({self._all[name] / max(steps, 1):.1%})")
            lines += [f"    {count:>{len(str(steps))}} {layer}" for layer, count in _layers(self._all, name).items()]
        return lines

    def warnings(self) -> dict[str, str]:
        """By bound: a message if it has acted so often since warm-up that the learning rate no longer matters."""
        steps, found = self._late["steps"] - self._late["skipped"], {}
        if steps < _ENOUGH_STEPS:
            return {}
        for name in "max_change", "max_change_per_layer":
            layers = [layer for layer, count in _layers(self._late, name).items() if count >= _NEARLY_ALWAYS * steps]
            if layers or (name == "max_change" and self._late[name] >= _NEARLY_ALWAYS * steps):
                found[name] = (
                    f"{name} has acted on {self._late[name] / steps:.0%} of the steps since warm-up, so it sets "
                    f"the step of {some(layers) or 'the model'} and the learning rate no longer matters there. "
                    f"Lower optim.lr or raise optim.{name}."
                )
        if isinstance(self._optimizer, SgdMaxChange) and self._late["max_grad_norm"] >= _NEARLY_ALWAYS * steps:
            found["max_grad_norm"] = (
                "max_grad_norm has acted on nearly every step since warm-up, so SGD follows the normalised gradient. "
                "Raise optim.max_grad_norm if that is not intended."
            )
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"all": dict(self._all), "late": dict(self._late)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._all, self._late = Counter(state["all"]), Counter(state["late"])


def _layers(tally: Counter[str], bound: str) -> dict[str, int]:
    return {key.partition("/")[2]: count for key, count in tally.most_common() if key.startswith(f"{bound}/")}
