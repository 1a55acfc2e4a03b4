"""The two sums as numba kernels."""

from asr.ops.lfmmi.cpu_denominator import denominator
from asr.ops.lfmmi.cpu_numerator import numerator

__all__ = ["denominator", "numerator"]
