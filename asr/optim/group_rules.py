"""The rule of a parameter group that differs in it from its optimizer."""

import inspect
import pkgutil
from typing import Any

import torch

from asr.errors import SettingError, check_choice
from asr.optim._rule import Rule

# These are named and not imported, since their modules import the pipeline.
_BUILT_IN = {
    "adam": "asr.optim.adam:Adam",
    "lamb": "asr.optim.adam:Lamb",
    "sgd": "asr.optim.sgd:SgdMaxChange",
    "muon": "asr.optim.muon:Muon",
    "scaled_adam": "asr.optim.scaled_adam:ScaledAdam",
}


def rule_class(rule: object) -> Any:
    """Return the class that a group's `rule` stands for: a built-in rule's name, or a subclass of `Pipeline`."""
    if isinstance(rule, str):
        check_choice("rule", rule, *_BUILT_IN)
        return pkgutil.resolve_name(_BUILT_IN[rule])
    if isinstance(rule, type) and issubclass(rule, Rule) and rule._mixes_with_other_rules:
        return rule
    raise SettingError("rule", rule, f"one of {', '.join(_BUILT_IN)}, or a subclass of Pipeline with a `direction`")


def build_rule(settings: dict[str, Any]) -> tuple[str, Any]:
    """Return the name under which a group's rule is stored, and an optimizer of that rule on a stand-in tensor."""
    cls = rule_class(settings["rule"])
    _, *accepted = inspect.signature(cls).parameters
    arguments = {key: settings[key] for key in (*accepted, "lr") if key in settings}
    names = {path: name for name, path in _BUILT_IN.items()}
    path = f"{cls.__module__}:{cls.__qualname__}"
    return names.get(path, cls.__qualname__), cls([("weight", torch.zeros(1, 1))], **arguments)
