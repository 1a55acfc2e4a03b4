"""Drives the Triton kernels: at most six launches a step for parameters of one dtype, and no wait for the device."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from asr.ops.transfer import to_device
from asr.ops.update import gpu, gpu_limits, gpu_tables
from asr.ops.update import tables as t
from asr.optim._step import Step

_TRITON_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_CAPTURE_BYTES = 2**20


@dataclass(frozen=True)
class _Plan:
    """The tables that stay the same while the same tensors have gradients, and the scratch space."""

    blocks: Tensor
    sum_starts: Tensor  # each tensor's first row in what the small kernels add up: blocks, or with shards one row
    block_slots: Tensor
    tensor_slots: Tensor
    layer_starts: Tensor
    members: Tensor  # the tensors, sorted by layer
    runs: list[tuple[tl.dtype, int, int]]  # a dtype, its first block and its number of blocks
    gradient_sums: Tensor
    direction_sums: Tensor
    layer_sums: Tensor
    factors: Tensor
    corrections: Tensor
    decisions: Tensor
    one: Tensor
    launchers: dict[object, Any] = field(default_factory=dict)

    def launch(
        self, kernel: Any, variant: object, programs: int, warps: int, stream: int | None, *arguments: Any
    ) -> None:
        """Launch a kernel and remember its compiled form, which Triton takes longer to find than to launch."""
        launcher = self.launchers.get((id(kernel), variant))
        if launcher is not None:
            launcher(*arguments, stream=stream)
        else:
            compiled = kernel[programs,](*arguments, num_warps=warps)
            if stream is not None:
                self.launchers[id(kernel), variant] = compiled[programs, 1, 1]


class Engine:
    """Takes the steps of one optimizer, whose rule keeps the state named by `moments`."""

    DTYPES = frozenset(_TRITON_TYPES)

    def __init__(self, moments: tuple[str, ...]) -> None:
        self._moments = moments
        self._addresses: list[list[int]] = []
        self._layout: object = None
        self._shape: object = None
        self._sent_groups: tuple[list[t.Group], Tensor] | None = None
        self._staging: Tensor | None = None
        self._captured: list[object] = []  # a CUDA graph reads these for as long as it lives

    def run(self, step: Step, clip_of: object) -> Tensor:
        """Take the step, and return the values of its report. A kernel decides the clip, so `clip_of` is not used."""
        on_gpu = step.skipped_steps.is_cuda  # if not, this is Triton's interpreter
        capturing = on_gpu and torch.cuda.is_current_stream_capturing()
        if on_gpu and not capturing and (self._staging is None or self._staging.numel() < _CAPTURE_BYTES):
            self._staging = torch.empty(_CAPTURE_BYTES, dtype=torch.uint8, pin_memory=True)
        addresses = step.addresses(self._moments)
        if addresses != self._addresses or step.layout is not self._layout:
            self._prepare(step, addresses, capturing)
        groups = self._groups(step, capturing)
        plan = self._plan
        tensors = self._tensors
        grad_scale = plan.one if step.grad_scale is None else step.grad_scale.to(plan.one)
        stream = triton.runtime.driver.active.get_current_stream(tensors.get_device()) if on_gpu else None
        is_adam = len(self._moments) == 2
        layers = len(step.layout.layer_names)
        figures = t.SCALARS + t.LAYER_ROWS * layers + len(step.layout.slots)
        # Without a cap or a trust ratio, the step can be applied as soon as its direction is known.
        limited = any(
            group.trust or min(group.max_change, group.max_change_per_layer) < math.inf for group in step.groups
        )

        def over_blocks(which: tl.constexpr, sums: Tensor) -> Tensor:
            """Run one phase of the step over all tensors, and return the sums that it has stored, over all ranks."""
            for dtype, first, count in plan.runs:
                plan.launch(
                    gpu.over_blocks, (which.value, first), count, gpu.WARPS, stream,
                    plan.blocks, tensors, groups, grad_scale, plan.decisions, plan.corrections, plan.factors, sums,
                    first, which.value, is_adam, dtype, gpu.BLOCK,
                )  # fmt: skip
            sharding = step.layout.sharding
            if sharding is None or which.value == gpu.APPLY.value:
                return sums
            return sharding.total(sums, plan.block_slots, plan.tensor_slots)

        def decide(kernel: Any, programs: int, *arguments: Any) -> None:
            plan.launch(kernel, None, programs, gpu_limits.WARPS, stream, *arguments)

        with torch.cuda.device_of(tensors):
            gradient_sums = over_blocks(gpu.MEASURE, plan.gradient_sums)
            report = plan.one.new_empty(figures)
            decide(
                gpu_limits.clip, 1, gradient_sums, tensors, groups, plan.decisions, plan.corrections, report,
                step.skipped_steps, len(gradient_sums), len(step.active), figures,
            )  # fmt: skip
            direction_sums = over_blocks(gpu.ADVANCE if limited else gpu.ADVANCE_AND_APPLY, plan.direction_sums)
            decide(
                gpu_limits.limit_layers, layers, plan.layer_starts, plan.members, plan.sum_starts, tensors, groups,
                gradient_sums, direction_sums, plan.decisions, plan.factors, plan.layer_sums, report,
            )  # fmt: skip
            decide(gpu_limits.limit_model, 1, plan.layer_sums, groups, plan.decisions, report, layers)
            if limited:
                over_blocks(gpu.APPLY, plan.direction_sums)
        if capturing:
            self._captured += [plan, tensors, groups]
            self._addresses = []  # tables sent during capture hold nothing until a replay
        return report

    def _prepare(self, step: Step, addresses: list[list[int]], capturing: bool) -> None:
        """Send the table of the tensors' addresses, and make a new plan if more than the gradients has moved."""
        # Fresh gradients have other addresses at almost every step, and the plan does not depend on those.
        shape = addresses[: t.GRADIENT], addresses[t.GRADIENT + 1 :]
        if shape != self._shape or step.layout is not self._layout:
            if capturing:
                raise RuntimeError("take one step with the same parameters before capturing the optimizer in a graph")
            step.check_state(self._moments)
            self._order = sorted(range(len(step.active)), key=lambda row: str(step.active[row].param.dtype))
            self._plan = _plan(step, self._order)
            self._shape = shape
            self._layout = step.layout
        table = np.ascontiguousarray(np.array(addresses, dtype=np.int64).T[self._order])
        self._tensors = self._send(table, step.device, capturing)
        self._addresses = addresses

    def _groups(self, step: Step, capturing: bool) -> Tensor:
        """Return the table of the groups' settings on the device. It is sent only when it has changed."""
        held: dict[int, Any] = {row: group.lr for row, group in enumerate(step.groups) if isinstance(group.lr, Tensor)}
        rows = [group._replace(lr=0.0) if row in held else group for row, group in enumerate(step.groups)]
        if self._sent_groups and self._sent_groups[0] == rows and not capturing:
            groups = self._sent_groups[1]
        else:
            groups = self._send(np.array(rows, dtype=np.float64), step.device, capturing)
            self._sent_groups = None if capturing or held else (rows, groups)
        for row, lr in held.items():  # read on the device, so that a captured graph follows a schedule
            groups[row, t.LR].fill_(lr.reshape(()))
        return groups

    def _send(self, table: NDArray, device: torch.device, capturing: bool) -> Tensor:
        """Copy a table to the device, in a way that a CUDA graph can replay if one is being captured."""
        host = torch.from_numpy(table)
        if not capturing:
            return to_device(host, device)
        # Pinned memory cannot be allocated during capture, and each replay copies from it again.
        if self._staging is None or self._staging.numel() < table.nbytes:
            raise RuntimeError("too many captures in a row: take one step outside a graph between them")
        pinned = self._staging[: table.nbytes]
        self._staging = self._staging[table.nbytes :]
        self._captured.append(pinned)
        return pinned.view(host.dtype).view(host.shape).copy_(host).to(device, non_blocking=True)


def _plan(step: Step, order: list[int]) -> _Plan:
    """Make the plan for the active tensors, taken in an `order` that keeps those of one dtype together."""
    slots = [step.active[row] for row in order]
    layers = len(step.layout.layer_names)
    device = step.device
    blocks = t.split_into_blocks([slot.param.numel() for slot in slots], gpu.BLOCK)
    block_starts = np.searchsorted(blocks[:, 0], np.arange(len(slots) + 1))
    layer, numbers = np.array([(slot.layer, slot.number) for slot in slots]).T
    members = np.argsort(layer, kind="stable")
    layer_starts = np.searchsorted(layer[members], np.arange(layers + 1))
    runs = []
    for dtype, triton_type in _TRITON_TYPES.items():
        rows = [row for row, slot in enumerate(slots) if slot.param.dtype == dtype]
        if not rows:
            continue
        first = int(block_starts[rows[0]])
        count = int(block_starts[rows[-1] + 1]) - first
        if count:
            runs.append((triton_type, first, count))

    def scratch(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=device)

    def send(table: NDArray) -> Tensor:
        return to_device(torch.from_numpy(table).int(), device)

    return _Plan(
        blocks=to_device(torch.from_numpy(blocks), device),
        sum_starts=send(np.arange(len(slots) + 1) if step.layout.sharding else block_starts),
        block_slots=send(numbers[blocks[:, 0]]),
        tensor_slots=send(numbers),
        layer_starts=send(layer_starts),
        members=send(members),
        runs=runs,
        gradient_sums=scratch(len(blocks), 2),
        direction_sums=scratch(len(blocks), 2),
        layer_sums=scratch(layers, 2),
        factors=scratch(len(slots), 2),
        corrections=scratch(len(slots), 2).float(),
        decisions=scratch(gpu_tables.DECISIONS),
        one=torch.ones((), dtype=torch.float32, device=device),
    )
