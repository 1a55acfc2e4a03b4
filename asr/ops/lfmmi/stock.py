"""The two sums in stock torch."""

from asr.ops.lfmmi.stock_denominator import denominator
from asr.ops.lfmmi.stock_numerator import numerator

__all__ = ["denominator", "numerator"]
