"""An optimizer's parameter groups: what they hold, which rule updates them, and how their state is saved."""

import math
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from asr.errors import UserError
from asr.optim import _saved_state
from asr.optim._layout import Layout, Slot
from asr.optim._rule import Rule
from asr.optim.group_rules import build_rule
from asr.parallel import shards


class ParameterGroups(Rule, torch.optim.Optimizer):
    """An optimizer without its step. It is itself the rule of every group that names no other."""

    _whole_model: ClassVar[tuple[str, ...]] = ("max_grad_norm", "max_change")  # no group can differ in these

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self._group_rules: dict[str, Rule] = {}  # by the name that a group holds under "rule"
        super().__init__(params, defaults)
        if not self._layout.slots:
            raise UserError("the optimizer got no parameters")

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The name of each layer, in the order of the report's per-layer figures."""
        return self._layout.layer_names

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """The name of each tensor, in the order of the report's trust ratios."""
        return self._layout.tensor_names

    @property
    def layer_caps(self) -> tuple[float, ...]:
        """The `max_change_per_layer` of each layer, which is the smallest among those of its tensors' groups."""
        caps = [math.inf] * len(self.layer_names)
        for slot in self._layout.slots:
            caps[slot.layer] = min(caps[slot.layer], self.param_groups[slot.group]["max_change_per_layer"])
        return tuple(caps)

    @property
    def tensor_rules(self) -> tuple[str, ...]:
        """The name of the rule that updates each tensor, in the order of `tensor_names`."""
        return tuple(self._slot_rule(slot)._rule_name() for slot in self._layout.slots)

    @property
    def lamb_groups(self) -> list[dict[str, Any]]:
        """The parameter groups whose rule has trust ratios."""
        return [group for group in self.param_groups if self._group_rule(group)._has_trust_ratios]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("rule") is not None and "rule" not in self.defaults:
            param_group = self._with_own_rule(param_group)
        group = {**(self.param_groups[0] if self.param_groups else self.defaults), **param_group}
        self._group_rule(param_group).check({**self.defaults, **param_group})
        self._check_whole_model([*self.param_groups[:1], group])
        super().add_param_group({**{name: group[name] for name in self._whole_model}, **param_group})
        try:
            layout = Layout.of(self.param_groups)
            self._group_rule(param_group)._check_group(self.param_groups[-1])
            self._check_parameters(layout)
        except UserError:
            self.param_groups.pop()
            raise
        self._layout = layout

    def _with_own_rule(self, param_group: dict[str, Any]) -> dict[str, Any]:
        """Return the group with its rule's name, and that rule's defaults for the settings that this class lacks."""
        if not self._mixes_with_other_rules:
            raise UserError(f"rule is not allowed: {self._rule_name()} updates all parameter groups itself")
        name, rule = build_rule({**self.defaults, **param_group})
        foreign = [key for key in rule._whole_model if key not in self._whole_model]
        for key in param_group.keys() & foreign:
            raise UserError(f"{key} spans all parameter groups, so it needs {rule._rule_name()} as the optimizer")
        lacking = {key: value for key, value in rule.defaults.items() if key not in (*self.defaults, *foreign)}
        if type(self._group_rules.setdefault(name, rule)) is not type(rule):
            raise UserError(f"rule: two different classes are called {name}, so rename one")
        return {**lacking, **param_group, "rule": name}

    def _group_rule(self, group: dict[str, Any]) -> Rule:
        return self._group_rules[group["rule"]] if group.get("rule") in self._group_rules else self

    def _slot_rule(self, slot: Slot) -> Rule:
        """Return the rule that updates one parameter."""
        group = self.param_groups[slot.group]
        whole = self._layout.slots[slot.number].param
        return self._group_rule(group)._rule_for(whole, self.tensor_names[slot.number], group)

    def _check_whole_model(self, groups: list[dict[str, Any]]) -> None:
        for name in self._whole_model:
            if any(group[name] != groups[0][name] for group in groups):
                raise UserError(
                    f"{name} spans all parameter groups, so they cannot differ in it: set it on the optimizer"
                )

    def _check_parameters(self, layout: Layout) -> None:
        """Raise `UserError` if the rule cannot update one of the parameters."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state. The per-element state of a DTensor is a DTensor, as in torch's optimizers."""
        saved = super().state_dict()
        if self._layout.sharding is not None:
            states = saved["state"]
            for key, param in _saved_state.params_by_key(saved, self.param_groups):
                if key in states:
                    state = states[key]
                    states[key] = {name: _saved_state.distributed_like(value, param) for name, value in state.items()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or of the matching torch.optim class. Bounds that it lacks stay as they are.

        The state of a DTensor may be given as a whole, plain tensor.
        """
        loaded: dict[str, Any] = {}

        def complete(_: object, given: dict[str, Any]) -> dict[str, Any]:
            mine = self.param_groups
            theirs = given["param_groups"]
            if len(mine) != len(theirs):
                raise ValueError(f"the state has {len(theirs)} parameter groups, and this optimizer has {len(mine)}")
            groups = []
            for own, saved in zip(mine, theirs, strict=True):
                if own.get("rule") != saved.get("rule"):
                    raise ValueError(f"a saved group has the rule {saved.get('rule')}, not {own.get('rule')}")
                rule = self._group_rule(own)
                groups.append({**own, **rule._adopt(saved)})
                rule.check(groups[-1])
            loaded.update(given, param_groups=groups)
            return loaded

        def restore(_: object) -> None:
            # torch has cast the state to each parameter's dtype, which would round a bf16 model's moments.
            slots = {id(slot.param): slot for slot in self._layout.slots}
            for key, param in _saved_state.params_by_key(loaded, self.param_groups):
                state = loaded["state"].get(key)
                if state:
                    slot = slots[id(param)]
                    own = {name: _saved_state.local_part(value, param) for name, value in state.items()}
                    group = self.param_groups[slot.group]
                    self.state[param] = self._slot_rule(slot)._restored_state(shards.local(param), group, own)
            self._load_whole_model_state(loaded)

        # Ours are the innermost hooks, so that a user's own hooks see and change what they would in torch.
        with self.register_load_state_dict_pre_hook(complete), self.register_load_state_dict_post_hook(restore, True):
            super().load_state_dict(state_dict)

    def _load_whole_model_state(self, saved: dict[str, Any]) -> None:
        """Take from a state dict what belongs to no single parameter."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_group_rules": self._group_rules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_group_rules", {})  # a pickle from before groups had rules lacks it
        self._layout = Layout.of(self.param_groups)
