"""The tables' column numbers as compile-time constants, the only globals that a Triton kernel may read."""

from typing import Any

import triton.language as tl

from asr.ops.update import tables

GROUP_COLUMNS = tl.constexpr(len(tables.Group._fields))

# What the small kernels decide for the passes: whether to step, the clip's factor, the whole-model cap's.
OK, CLIP, MODEL = (tl.constexpr(index) for index in range(3))
DECISIONS = 3


def __getattr__(name: str) -> Any:
    if not name.isupper():
        raise AttributeError(name)
    return tl.constexpr(getattr(tables, name))
