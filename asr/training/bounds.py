"""Says which of the optimizer's bounds (clips and caps) are in force, and how often each one acted."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from asr.errors import some
from asr.optim import Pipeline, ScaledAdam, SgdMaxChange, StepReport
from asr.optim.pipeline import BOUNDS
from asr.training.cap_suggestions import CAPS, StepSizes, Suggestion

_NEARLY_ALWAYS = 0.9
_ENOUGH_STEPS = 20


def _bounds(optimizer: Pipeline) -> dict[str, list[dict[str, Any]]]:
    """Return the name of each bound that the optimizer has, with the parameter groups to which it applies."""
    bounds = dict.fromkeys(BOUNDS, optimizer.param_groups)
    if isinstance(optimizer, ScaledAdam):
        bounds["clipping_scale"] = optimizer.param_groups
    if optimizer.lamb_groups:
        bounds |= dict.fromkeys(("ratio_min", "ratio_max"), optimizer.lamb_groups)
    return bounds


def _is_off(name: str, value: float) -> bool:
    return value <= 0 if name == "ratio_min" else value == math.inf


def describe_bounds(optimizer: Pipeline) -> list[str]:
    """Return a line for each bound, defaults included, which names any tensors that have a value of their own."""
    lines = [f"Bounds in force (a layer is a {optimizer.defaults['layers']}):"]
    for name, groups in _bounds(optimizer).items():
        usual = optimizer.defaults.get(name, groups[0][name])
        lines.append(f"  {name} = {usual:g}{' (off)' if _is_off(name, usual) else ''}")
        for group in groups:
            if group[name] != usual:
                lines[-1] += f"; {group[name]:g} for {some(group.get('param_names', ['a group']))}"
    return lines


def describe_rules(optimizer: Pipeline) -> list[str]:
    """Return a line for each update rule, with its tensors. An optimizer that has only one rule gets none."""
    names_by_rule: dict[str, list[str]] = {}
    for name, rule in zip(optimizer.tensor_names, optimizer.tensor_rules, strict=True):
        names_by_rule.setdefault(rule, []).append(name)
    if len(names_by_rule) == 1:
        return []
    return [f"{rule} updates {len(names)} of the tensors: {some(names, 40)}" for rule, names in names_by_rule.items()]


class BoundTally:
    """Counts the steps on which each bound acted, over the run and after warm-up."""

    def __init__(self, optimizer: Pipeline, warmup_steps: int) -> None:
        self._optimizer = optimizer
        self._warmup_steps = warmup_steps
        # The keys of both are "steps", "skipped", a bound's name, and "bound/layer".
        self._all = Counter[str]()
        self._after_warmup = Counter[str]()
        self._sizes = StepSizes(optimizer)
        self._in_force = [
            name
            for name, groups in _bounds(optimizer).items()
            if not all(_is_off(name, group[name]) for group in groups)
        ]

    def add(self, steps: Sequence[int], reports: StepReport) -> None:
        """Count these steps. `reports` is on the CPU, and has a row for each of them."""
        acted = {
            "steps": torch.ones(len(steps), dtype=torch.bool),
            "skipped": reports.skipped,
            "max_grad_value": reports.clamped > 0,
            "max_grad_norm": reports.clip_factor < 1,
            "max_change": reports.model_factor < 1,
        }
        if "clipping_scale" in self._in_force:  # the clip's factor is then the product of those of two bounds
            by_norm = (self._optimizer.param_groups[0]["max_grad_norm"] / reports.grad_norm).clamp(max=1)
            acted["max_grad_norm"] = (by_norm < 1) & ~reports.skipped
            acted["clipping_scale"] = reports.clip_factor < by_norm * (1 - 1e-6)
        by_layer = {"max_change_per_layer": (reports.layer_names, reports.layer_factor < 1)}
        for name in {"ratio_min", "ratio_max"} & set(self._in_force):
            by_layer[name] = reports.tensor_names, self._at_ratio_bound(name, reports)
        for name, (layers, on_layer) in by_layer.items():
            acted[name] = on_layer.any(1)
            acted.update(zip((f"{name}/{layer}" for layer in layers), on_layer.unbind(1), strict=True))
        table = torch.column_stack(list(acted.values()))  # a row for each step, and a column for each key
        after_warmup = torch.tensor(steps) > self._warmup_steps
        self._all += _column_sums(acted, table)
        self._after_warmup += _column_sums(acted, table[after_warmup])
        self._sizes.add(reports)

    def _at_ratio_bound(self, name: str, reports: StepReport) -> Tensor:
        """Return (steps, tensors): whether each of LAMB's trust ratios was clamped to the bound `name`."""
        groups = self._optimizer.param_groups
        bound_of = {id(param): math.nan for group in groups for param in group["params"]}
        for group in self._optimizer.lamb_groups:
            if group["weight_decay"] or group["trust_without_decay"]:
                bound_of |= dict.fromkeys(map(id, group["params"]), group[name])
        return (reports.trust_ratio == torch.tensor(list(bound_of.values()))) & ~reports.skipped[:, None]

    def counts(self) -> dict[str, Any]:
        """Return the counts as `run.json` holds them."""
        acted = {name: {"steps": self._all[name], "layers": _layers(self._all, name)} for name in self._in_force}
        suggested = {each.key: each.value for each in self._suggestions().values()}
        return {"steps": self._all["steps"], "skipped": self._all["skipped"], "acted": acted, "suggested": suggested}

    def _idle_caps(self) -> list[str]:
        return [cap for cap in CAPS if cap in self._in_force and not self._all[cap]]

    def _suggestions(self) -> dict[str, Suggestion]:
        """Return a value for each cap that is set and has never acted."""
        return {cap: suggestion for cap in self._idle_caps() if (suggestion := self._sizes.suggestion(cap))}

    def summary(self) -> list[str]:
        """Return the lines that are printed at the end of training."""
        steps = self._all["steps"]
        lines = [f"Of {steps} steps, {self._all['skipped']} were skipped for a gradient that was not finite."]
        for name in self._in_force:
            lines.append(f"  {name} acted on {self._all[name]} ({self._all[name] / max(steps, 1):.1%})")
            lines += [f"    {count:>{len(str(steps))}} {layer}" for layer, count in _layers(self._all, name).items()]
        return lines + self._advice_on_idle_caps()

    def _advice_on_idle_caps(self) -> list[str]:
        suggestions = self._suggestions()
        lines = []
        for cap in self._idle_caps():
            lines.append(f"{cap} never acted, so it made no difference to this run.")
            if found := suggestions.get(cap):
                lines[-1] += f" A cap of {found.value:g} would have acted on {found.reached} of {found.steps} steps."
        if suggestions:
            overrides = " ".join(f"{each.key}={each.value:g}" for each in suggestions.values())
            lines.append(f"To cap the largest tenth of such steps in a new run, add: {overrides}")
        return lines

    def warnings(self) -> dict[str, str]:
        """Return a warning for each bound that acts so often after warm-up that the learning rate does not matter."""
        counts = self._after_warmup
        steps = counts["steps"] - counts["skipped"]
        if steps < _ENOUGH_STEPS:
            return {}
        found = {}
        for name in "max_change", "max_change_per_layer":
            layers = [layer for layer, count in _layers(counts, name).items() if count >= _NEARLY_ALWAYS * steps]
            if layers or (name == "max_change" and counts[name] >= _NEARLY_ALWAYS * steps):
                found[name] = (
                    f"{name} has acted on {counts[name] / steps:.0%} of the steps since warm-up, so it sets "
                    f"the step of {some(layers) or 'the model'} and the learning rate no longer matters there. "
                    f"Lower optim.lr or raise optim.{name}."
                )
        if isinstance(self._optimizer, SgdMaxChange) and counts["max_grad_norm"] >= _NEARLY_ALWAYS * steps:
            found["max_grad_norm"] = (
                "max_grad_norm has acted on nearly every step since warm-up, so SGD follows the normalised gradient. "
                "Raise optim.max_grad_norm if that is not intended."
            )
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"all": dict(self._all), "late": dict(self._after_warmup), "sizes": self._sizes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._all = Counter(state["all"])
        self._after_warmup = Counter(state["late"])
        if "sizes" in state:  # without them, a suggestion rests on the steps from here on
            self._sizes.load_state_dict(state["sizes"])


def _column_sums(keys: Iterable[str], table: Tensor) -> Counter[str]:
    return Counter(dict(zip(keys, table.sum(0).tolist(), strict=True)))


def _layers(tally: Counter[str], bound: str) -> dict[str, int]:
    """Return how often a bound acted on each layer, most often first."""
    return {key.partition("/")[2]: count for key, count in tally.most_common() if key.startswith(f"{bound}/")}
