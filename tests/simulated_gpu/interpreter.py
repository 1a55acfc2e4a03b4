"""Mends Triton's interpreter and makes it quicker. This part also serves tests without the simulated GPU.

It works with Triton 3.6 and 3.8. A process that has called `mend_interpreter` can no longer compile kernels.
"""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.language import core  # noqa: F401 (Triton patches the language modules among this file's globals)
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def is_bfloat16(handle):
    return handle.data.dtype == np.uint16 and handle.dtype.scalar == tl.bfloat16


def widened(handle):
    """Convert bfloat16, which the interpreter stores as uint16, to float32. Other types pass through."""
    if not is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded_to_bfloat16(values):
    """Round to the nearest, and ties to even, as a GPU does. The interpreter would cut the bits off."""
    values = np.array(values, np.float32)
    bits = values.view(np.uint32)
    upper_half = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, upper_half).astype(np.uint16), tl.bfloat16)


def _mend_bfloat16():
    """The interpreter would compute with the bit patterns of bfloat16, as if they were integers."""
    plain_cast = InterpreterBuilder.cast_impl
    plain_binary = InterpreterBuilder.binary_op
    plain_unary = InterpreterBuilder.unary_op
    plain_dot = InterpreterBuilder.create_dot
    plain_sum = interpreter.ReduceOps.sum

    def cast(builder, source, target):
        if target.scalar == tl.bfloat16:
            return rounded_to_bfloat16(widened(source).data)
        return plain_cast(builder, widened(source), target)

    def binary(builder, left, right, op):
        if not is_bfloat16(left):
            return plain_binary(builder, left, right, op)
        result = op(widened(left).data, widened(right).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else rounded_to_bfloat16(result)

    def unary(builder, value, op):
        return rounded_to_bfloat16(op(widened(value).data)) if is_bfloat16(value) else plain_unary(builder, value, op)

    def total(reduction, tensor):
        if not is_bfloat16(tensor.handle):
            return plain_sum(reduction, tensor)
        result = np.sum(widened(tensor.handle).data, axis=reduction.axis, keepdims=reduction.keep_dims)
        return reduction.to_tensor(rounded_to_bfloat16(result).data, tl.bfloat16)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.binary_op = binary
    InterpreterBuilder.unary_op = unary
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: plain_dot(builder, widened(a), widened(b), *rest)
    InterpreterBuilder.get_bf16 = lambda builder, value: rounded_to_bfloat16([value])
    interpreter.ReduceOps.sum = total


def _patch_language_once():
    """The interpreter would patch all of triton.language at each launch and at each call of a device function."""
    interpreter._patch_lang(_patch_language_once)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    # Triton 3.6 calls int() on an array of one element, which numpy refuses since 2.4.
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())


def _skip_needless_work():
    builder = interpreter.interpreter_builder
    # The checks for overflow are computed, but then asserted only in debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@functools.cache
def mend_interpreter():
    _mend_bfloat16()
    _patch_language_once()
    _skip_needless_work()
