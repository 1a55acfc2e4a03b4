"""The Triton bodies."""

from asr.ops.lfmmi.gpu_denominator import denominator
from asr.ops.lfmmi.gpu_numerator import numerator

__all__ = ["denominator", "numerator"]
