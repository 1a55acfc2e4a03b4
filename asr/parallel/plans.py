"""Says which layers tensor parallelism splits over the ranks, and how."""

from typing import Any

from torch import Tensor, nn

from asr.models.joint import Joint
from asr.models.tdnnf import TdnnfLayer


def wait_for_collective(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Give a split layer's output real memory, as a forward hook.

    Until a collective has finished, its result is a wrapper whose address is null, which our kernels cannot read.
    """
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return output.clone() if isinstance(output, AsyncCollectiveTensor) else output


def split_layers(model: nn.Module) -> dict[str, Any]:
    """Return the plan for `parallelize_module`. The code around the split layers sees whole, plain tensors."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    plan: dict[str, Any] = {}
    for prefix, parent in model.named_modules():
        for name, layer in parent.named_children():
            # The transducer loss reads the joint's weight directly, as attention does with its subclass of Linear.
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
