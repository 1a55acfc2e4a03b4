"""Finds the blocks of a model: the parts that can be sharded, compiled or recomputed one at a time."""

from torch import nn

from asr.models.chain import Head
from asr.models.lstm import LstmStack
from asr.models.tdnnf import TdnnfLayer


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the model's blocks, in the order in which it holds them."""
    return [module for module in model.modules() if isinstance(module, TdnnfLayer | Head | LstmStack)]
