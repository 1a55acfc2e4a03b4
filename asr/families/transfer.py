"""Copies a source run's weights into a new model, whose units may differ from the source's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

Rows = dict[int, int]  # from a row of the new model to the source's row for the same unit


class SharedRows(NamedTuple):
    """The units that a new model has in common with its source.

    Attributes:
        by_layer: The shared rows of each layer that has a row for each unit, by the layer's name.
        summary: How many units are shared, for a message, such as "5 of the 9 units".
    """

    by_layer: dict[str, Rows]
    summary: str


class Transfer(NamedTuple):
    """The outcome of `copy_weights`.

    Attributes:
        still_random: The tensors of the new model that are still random, in whole or in part.
        misfits: The tensors that only one of the two models has, or whose shapes differ.
    """

    still_random: set[str]
    misfits: list[str]


def rows_by_name(new: Sequence[str], old: Sequence[str]) -> Rows:
    """Match two lists of units by name. A unit without an exact match takes one that differs only in case."""
    old_rows = {name.casefold(): row for row, name in enumerate(old)} | {name: row for row, name in enumerate(old)}
    found = {row: old_rows.get(name, old_rows.get(name.casefold())) for row, name in enumerate(new)}
    return {row: old_row for row, old_row in found.items() if old_row is not None}


def copy_weights(
    model: nn.Module, source: Mapping[str, Tensor], shared: SharedRows, optional_modules: Sequence[str]
) -> Transfer:
    """Copy the source's tensors into the model. Either of the two may lack the `optional_modules`."""
    optional = tuple(f"{name}." for name in optional_modules)
    own = model.state_dict()
    still_random = set()
    misfits = []
    for name, tensor in own.items():
        given = source.get(name)
        rows = shared.by_layer.get(name.rpartition(".")[0])
        if given is None and name.startswith(optional):
            still_random.add(name)
        elif given is not None and rows is None and given.shape == tensor.shape:
            tensor.copy_(given)
        elif given is not None and rows is not None and given.shape[1:] == tensor.shape[1:]:
            rows = {new: old for new, old in rows.items() if old < len(given)}  # an RNN-T lacks a TDT's last rows
            tensor[list(rows)] = given[list(rows.values())].to(tensor)
            if len(rows) < len(tensor):
                still_random.add(name)
        else:
            misfits.append(name)
    misfits += [name for name in source if name not in own and not name.startswith(optional)]
    return Transfer(still_random, misfits)
