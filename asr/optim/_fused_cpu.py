"""Takes an optimizer step with the numba kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asr.ops._threads import even_slices, run_in_threads
from asr.ops.update import cpu
from asr.ops.update import tables as t
from asr.optim import _limits
from asr.optim._step import Step

_ELEMENTS_PER_THREAD = 32 * cpu.BLOCK  # less work than this does not pay for waking a thread


class Engine:
    """Takes the steps of one optimizer, whose rule keeps the state named by `moments`."""

    DTYPES = frozenset({torch.float32})

    def __init__(self, moments: tuple[str, ...]) -> None:
        self._moments = moments
        self._addresses: list[list[int]] = []

    def run(self, step: Step) -> Tensor:
        """Take the step, and return the values of its report."""
        addresses = step.addresses(self._moments)
        if addresses != self._addresses:
            step.check_state(self._moments)
            self._addresses = addresses
            self._tensors = np.array(addresses, dtype=np.int64).T.copy()
            self._blocks = t.split_into_blocks(self._tensors[:, t.SIZE].tolist(), cpu.BLOCK)
        groups = step.group_table()
        unscale = 1.0 if step.grad_scale is None else 1 / float(step.grad_scale)
        gradient_sums = step.over_ranks(self._sums(cpu.measure, groups, unscale))
        clip = _limits.clip(gradient_sums, step.groups[0].max_grad_norm)
        if not clip.finite:
            step.skipped_steps.add_(1)
            return _limits.limit(step, clip, gradient_sums, torch.zeros_like(gradient_sums)).report.float()

        is_adam = len(self._moments) == 2
        settings = groups, is_adam, unscale, float(clip.factor)
        step_sums = step.over_ranks(self._sums(cpu.advance, *settings))
        limits = _limits.limit(step, clip, gradient_sums, step_sums)
        shrinks = groups[self._tensors[:, t.GROUP], t.SHRINK_MOMENTUM]
        factors = np.stack([limits.step_sizes.numpy(), np.where(shrinks, limits.layer_factors.numpy(), 1)], 1)
        self._run(cpu.apply, factors[self._blocks[:, 0]], *settings)
        cpu.count_step(self._tensors)
        return limits.report.float()

    def _sums(self, kernel: Callable[..., None], *arguments: Any) -> Tensor:
        """Run a kernel that stores two sums for each block, and add them up for each tensor."""
        by_block = np.empty((len(self._blocks), 2))
        self._run(kernel, by_block, *arguments)
        by_tensor = np.zeros((len(self._tensors), 2))
        np.add.at(by_tensor, self._blocks[:, 0], by_block)
        return torch.from_numpy(by_tensor)

    def _run(self, kernel: Callable[..., None], by_block: NDArray, *arguments: Any) -> None:
        """Run a kernel over all blocks, in as many threads as the work pays for."""
        elements = int(self._tensors[:, t.SIZE].sum())
        blocks_per_thread = len(self._blocks) * _ELEMENTS_PER_THREAD // max(1, elements)
        parts = even_slices(len(self._blocks), blocks_per_thread)
        run_in_threads(lambda part: kernel(self._blocks[part], by_block[part], self._tensors, *arguments), parts)
