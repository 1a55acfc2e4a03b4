"""Which parts of a model are split over ranks, and how."""

from typing import Any

from torch import Tensor, nn

from asr.models.tdnnf import TdnnfLayer
from asr.models.transducer import Joint


def arrived(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """A collective's result can be a stand-in without memory, which a kernel of ours would take for a null pointer."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return output.clone() if isinstance(output, AsyncCollectiveTensor) else output


def split_layers(model: nn.Module) -> dict[str, Any]:
    """The plan for `parallelize_module`. Every layer gives a whole, plain tensor to the code around it."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    plan: dict[str, Any] = {}
    for prefix, parent in model.named_modules():
        for name, layer in parent.named_children():
            # The fused loss reads the joint's weight itself, and attention that of its subclass of Linear.
            if type(layer) is not nn.Linear or isinstance(parent, Joint):
                continue
            if not isinstance(parent, TdnnfLayer):
                style: Any = ColwiseParallel(output_layouts=Replicate())
            elif layer is parent.linear:  # the bottleneck stays split; as a DTensor, so that it may be uneven
                style = ColwiseParallel(use_local_output=False)
            else:
                style = RowwiseParallel()
            plan[f"{prefix}.{name}".lstrip(".")] = style
    return plan
