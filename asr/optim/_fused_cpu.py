"""Takes an optimizer step with the numba kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops._threads import even_slices, run_in_threads
from asr.ops.update import cpu, cpu_limits
from asr.ops.update import tables as t
from asr.optim._limits import Clipping
from asr.optim._step import Step

_ELEMENTS_PER_THREAD = 32 * cpu.BLOCK  # less work than this does not pay for waking a thread


class Measured(NamedTuple):
    """A step whose gradient has been measured."""

    step: Step
    groups: NDArray
    unscale: float
    clip: float
    gradient_sums: NDArray
    report: NDArray


class Engine:
    """Takes the steps of one optimizer, whose rule keeps the state named by `moments`."""

    DTYPES = frozenset({torch.float32})

    def __init__(self, moments: tuple[str, ...]) -> None:
        self._moments = moments
        self._addresses: list[list[int]] = []
        self._layout: object = None

    def run(self, step: Step, clip_of: Clipping) -> Tensor:
        """Take the step, and return the values of its report."""
        addresses = step.addresses(self._moments)
        if addresses != self._addresses or step.layout is not self._layout:
            self._prepare(step, addresses)
        groups = step.group_table()
        unscale = 1.0 if step.grad_scale is None else 1 / float(step.grad_scale)
        gradient_sums = self._sums(step, cpu.measure, groups, unscale)
        clip = clip_of(step, torch.from_numpy(gradient_sums))
        finite = bool(clip.finite)

        # A tensor without a gradient keeps this 1 as its trust ratio.
        report = np.ones(t.SCALARS + t.LAYER_ROWS * len(step.layout.layer_names) + len(step.layout.slots))
        report[t.GRAD_NORM] = float(clip.norm)
        report[t.CLIP_FACTOR] = float(clip.factor)
        report[t.CLAMPED] = gradient_sums[:, 1].sum() if finite else 0
        report[t.SKIPPED] = not finite
        report[t.CONSTRAINT] = 0
        measured = Measured(step, groups, unscale, float(clip.factor), gradient_sums, report)
        if finite:
            self._update(measured)
        else:
            step.skipped_steps.add_(1)
            self._limit(measured, np.zeros_like(gradient_sums))
        return torch.from_numpy(report).float()

    def _prepare(self, step: Step, addresses: list[list[int]]) -> None:
        """Make the tables of the tensors and of their blocks."""
        step.check_state(self._moments)
        self._addresses = addresses
        self._layout = step.layout
        self._tensors = np.array(addresses, dtype=np.int64).T.copy()
        self._layer_of = np.array([slot.layer for slot in step.active], dtype=np.int64)
        sizes = addresses[t.SIZE]
        self._blocks = t.split_into_blocks(sizes, cpu.BLOCK)
        self._elements = sum(sizes)

    def _update(self, measured: Measured) -> None:
        """Update the state and the weights by a gradient that is finite."""
        is_adam = len(self._moments) == 2
        settings = measured.groups, is_adam, measured.unscale, measured.clip
        step_sums = self._sums(measured.step, cpu.advance, *settings)
        factors = self._limit(measured, step_sums)
        if is_adam:
            self._run(cpu.apply, factors, *settings)
        else:  # SGD measures the weights as it changes them, which spares it from reading them twice
            step_sums[:, 1] = self._sums(measured.step, cpu.apply, factors, *settings)[:, 1]
            self._limit(measured, step_sums)
        cpu.count_step(self._tensors)

    def _limit(self, measured: Measured, step_sums: NDArray) -> NDArray:
        """Apply the caps and report them. Returns each tensor's step size and the factor of its momentum."""
        layers = len(measured.step.layout.layer_names)
        return cpu_limits.limit(
            self._tensors, self._layer_of, layers, measured.groups, measured.gradient_sums, step_sums, measured.report
        )

    def _sums(self, step: Step, kernel: Callable[..., None], *arguments: Any) -> NDArray:
        """Run a kernel, and add up its sums for each tensor, over its blocks and over all ranks."""
        by_tensor = cpu.add_up(self._blocks, self._run(kernel, *arguments), len(self._tensors))
        return by_tensor if step.layout.sharding is None else step.over_ranks(torch.from_numpy(by_tensor)).numpy()

    def _run(self, kernel: Callable[..., None], *arguments: Any) -> NDArray:
        """Run a kernel over all blocks, in as many threads as the work pays for, and return each block's two sums."""
        sums = np.empty((len(self._blocks), 2))
        blocks_per_thread = len(self._blocks) * _ELEMENTS_PER_THREAD // max(1, self._elements)
        parts = even_slices(len(self._blocks), blocks_per_thread)
        run_in_threads(lambda part: kernel(self._blocks[part], sums[part], self._tensors, *arguments), parts)
        return sums
