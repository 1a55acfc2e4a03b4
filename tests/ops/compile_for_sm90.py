"""Compile every Triton kernel for an H100, with no GPU, by running launches/*.py with launches turned into compiles.

Prints a JSON object: for each kernel, how many variants were compiled, and how many of them use 16-byte loads.
"""

import json
import runpy
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from asr.ops import kernels

compiled = defaultdict(dict)
launch = JITFunction.run


def compile_only(kernel, *args, **kwargs):
    binary = launch(kernel, *args, **kwargs | {"warmup": True})
    assert binary.asm["cubin"]
    compiled[kernel.fn.__name__][binary.hash] = "ld.global.v4" in binary.asm["ptx"]


JITFunction.run = compile_only
target = GPUTarget("cuda", 90, 32)
driver = SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
)
triton.runtime.driver.set_active(driver)
kernels.FUSED_MODULES["cpu"] = "gpu"

# Triton treats an integer argument of 1 as a constant, which makes a kernel of its own.
for script in sorted(Path(__file__).with_name("launches").glob("*.py")):
    runpy.run_path(str(script))
print(json.dumps({name: [len(variants), sum(variants.values())] for name, variants in compiled.items()}))
