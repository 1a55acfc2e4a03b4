"""The description of one step that the fused kernels and the stock-torch path both work from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.update import tables as t
from asr.optim._layout import Layout, Slot


@dataclass(frozen=True)
class Step:
    """The tensors and settings of one optimizer step. A tensor is active if it has a gradient."""

    layout: Layout
    active: list[Slot]  # this rank's parts of the tensors that have a gradient; the next two lists match this one
    gradients: list[Tensor]
    states: list[dict[str, Any]]
    groups: list[t.Group]  # `lr` may be a tensor
    grad_scale: Tensor | None  # a GradScaler's factor, still in the gradients
    skipped_steps: Tensor
    dtypes: set[torch.dtype | None]  # of the active tensors; None stands for one that no kernel can address
    param_groups: list[dict[str, Any]]  # the optimizer's own, which `groups` describes

    @property
    def device(self) -> torch.device:
        return self.skipped_steps.device

    def group_table(self) -> NDArray:
        """Return the groups' settings as a table. A learning rate that is a tensor on a GPU is waited for."""
        return np.array([group._replace(lr=float(group.lr)) for group in self.groups], dtype=np.float64)

    def over_ranks(self, sums: Tensor) -> Tensor:
        """Turn a row of sums for this rank's part of each active tensor into a row for the whole tensor."""
        if self.layout.sharding is None:
            return sums
        return self.layout.sharding.total_of(sums, [slot.number for slot in self.active])

    def addresses(self, moments: tuple[str, ...]) -> list[list[int]]:
        """Return the columns of the kernels' table of tensors, in the order of `asr.ops.update.tables`."""
        return [
            [slot.param.data_ptr() for slot in self.active],
            [gradient.data_ptr() for gradient in self.gradients],
            *([state[key].data_ptr() for state in self.states] for key in (moments[0], moments[-1], "step")),
            [gradient.numel() for gradient in self.gradients],
            [slot.group for slot in self.active],
            [slot.number for slot in self.active],
        ]

    def check_state(self, moments: tuple[str, ...]) -> None:
        """Raise a ValueError for state that does not match its parameter, which the kernels would read as garbage."""
        for slot, state in zip(self.active, self.states, strict=True):
            param = slot.param
            shapes = {"step": torch.Size()} | dict.fromkeys(moments, param.shape)
            for key, shape in shapes.items():
                value = state[key]
                matches = value.shape == shape and value.dtype == torch.float32 and value.device == param.device
                if not matches or (shape and not _same_order(value, param)):
                    name = self.layout.tensor_names[slot.number]
                    raise ValueError(
                        f"the optimizer's '{key}' of parameter '{name}' must be float32 {tuple(shape)} in its layout, "
                        f"on {param.device}. Build the optimizer after moving the model, from the same model."
                    )


def _same_order(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors of one shape lay out their elements alike in memory."""
    return a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())
