"""The memory that a kernel may touch."""

import bisect
import itertools

import numpy as np

from simulated_gpu import memory


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class Bounds:
    """Ranges of addresses, each from its start up to but not including its end."""

    def __init__(self, extents):
        extents = sorted([(0, 0), *extents])
        self._starts = [start for start, _ in extents]
        self._ends = list(itertools.accumulate((end for _, end in extents), max))  # ranges may overlap

    @classmethod
    def of_tensors(cls, tensors):
        return cls(_extent(tensor) for tensor in tensors if tensor.numel())

    @classmethod
    def of_all_allocations(cls):
        return cls((each.address, each.address + each.size) for each in list(memory.allocations.values()))

    def contain(self, addresses):
        if not addresses.size:
            return True
        if int(addresses.max()) < self._ends[bisect.bisect_right(self._starts, int(addresses.min())) - 1]:
            return True  # all in one range, as nearly always
        ranges = np.searchsorted(np.array(self._starts, np.uint64), addresses, "right") - 1
        return bool((addresses < np.array(self._ends, np.uint64)[ranges]).all())
