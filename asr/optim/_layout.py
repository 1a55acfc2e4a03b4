"""Which tensors an optimizer holds, and which of them form a layer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from asr.errors import UserError
from asr.optim._sharding import Sharding


def members(groups: Sequence[dict[str, Any]]) -> list[list[int]]:
    """Return the ids of each group's parameters, by which a change to the groups is noticed."""
    return [list(map(id, group["params"])) for group in groups]


@dataclass(frozen=True)
class Slot:
    """One parameter, with its own number and those of its parameter group and its layer."""

    param: Tensor
    number: int
    group: int
    layer: int


@dataclass(frozen=True)
class Layout:
    """All of an optimizer's parameters, each one once, with the names that the report gives them."""

    slots: tuple[Slot, ...]
    tensor_names: tuple[str, ...]
    layer_names: tuple[str, ...]
    members: list[list[int]]
    sharding: Sharding | None

    @classmethod
    def of(cls, groups: Sequence[dict[str, Any]]) -> "Layout":
        slots: dict[int, Slot] = {}
        names: list[str] = []
        seen: Counter[str] = Counter()
        layers: dict[str, int] = {}
        for index, group in enumerate(groups):
            by_module = group["layers"] == "module"
            if by_module and group["params"] and "param_names" not in group:
                raise UserError('layers="module" needs names: pass model.named_parameters(), not model.parameters()')
            for position, param in enumerate(group["params"]):
                if id(param) in slots:  # tied, and listed twice
                    continue
                given = group.get("param_names", ())
                name = given[position] if position < len(given) else str(len(slots))
                layer = (name.rpartition(".")[0] or "(root)") if by_module else name
                suffix = f"#{seen[name]}" if seen[name] else ""  # several models may use the same name
                seen[name] += 1
                names.append(name + suffix)
                layer_number = layers.setdefault(layer + suffix, len(layers))
                slots[id(param)] = Slot(param, len(slots), index, layer_number)
        devices = {str(slot.param.device) for slot in slots.values()}
        if len(devices) > 1:
            raise UserError(f"the parameters lie on {sorted(devices)}: one optimizer serves one device")
        sharding = Sharding.of([slot.param for slot in slots.values()])
        return cls(tuple(slots.values()), tuple(names), tuple(layers), members(groups), sharding)
