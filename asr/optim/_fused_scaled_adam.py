"""Takes a step of ScaledAdam with the numba kernels."""

import numpy as np
import torch
from numpy.typing import NDArray

from asr.ops.update import cpu, cpu_limits, cpu_scaled_adam
from asr.ops.update import tables as t
from asr.optim import _fused_cpu
from asr.optim._scales import update_scales
from asr.optim._step import Step


class Engine(_fused_cpu.Engine):
    """Takes the steps of one ScaledAdam."""

    def _update(self, measured: _fused_cpu.Measured) -> None:
        step = measured.step
        settings = measured.groups, measured.unscale, measured.clip
        weight_sums = self._sums(step, cpu_scaled_adam.weigh, *settings)
        cpu.count_step(self._tensors)
        factors = self._factors(step, weight_sums)
        step_sums = self._sums(step, cpu_scaled_adam.advance, factors, *settings)
        step_sums[:, 1] = weight_sums[:, 0]
        step_sizes = self._limit(measured, step_sums)[:, cpu_limits.STEP_SIZE]
        self._run(cpu_scaled_adam.apply, factors, step_sizes.copy())

    def _factors(self, step: Step, weight_sums: NDArray) -> NDArray:
        """Update each tensor's scale, and return the kernels' table of factors."""
        table = np.empty((len(step.active), 4))
        sizes = np.array([step.layout.slots[slot.number].param.numel() for slot in step.active])
        for index in np.unique(self._tensors[:, t.GROUP]):
            group = step.param_groups[index]
            rows = np.flatnonzero(self._tensors[:, t.GROUP] == index)
            states = [step.states[row] for row in rows]
            sums = torch.from_numpy(weight_sums[rows])
            factors = update_scales(group, states, sizes[rows].tolist(), sums, finite=torch.tensor(True))
            table[rows, cpu_scaled_adam.GAIN] = factors.gain.numpy()
            table[rows, cpu_scaled_adam.CORRECTION] = factors.correction.numpy()
            table[rows, cpu_scaled_adam.SHRINK] = factors.shrink.numpy()
            table[rows, cpu_scaled_adam.LARGEST_WEIGHT] = np.where(sizes[rows] == 1, group["scalar_max"], np.inf)
        return table
