"""Finds the blocks of a model: the parts that can be sharded, compiled or recomputed one at a time."""

from torch import nn


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """Return the blocks that a model or one of its parts lists. A module without `list_blocks` has none."""
    list_blocks = getattr(module, "list_blocks", None)
    return [] if list_blocks is None else list(list_blocks())
