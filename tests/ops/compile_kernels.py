"""Compiles Triton kernels for one architecture, with no GPU: `python compile_kernels.py 80 launches/ctc.py ...`.

Each script runs on host tensors, with its launches turned into compiles. The output is a JSON list, with an entry for
each variant of each kernel.
"""

import json
import re
import runpy
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from asr.ops import _triton, kernels

# Multiprocessors and the KiB of shared memory for one program, on an A100, RTX 4090, H100, B200 and RTX 5090.
CARDS = {80: (108, 163), 89: (128, 99), 90: (132, 227), 100: (148, 227), 120: (170, 99)}


def describe(kernel, binary, grid, card):
    assert binary.asm["cubin"]
    ptx = binary.asm["ptx"]
    return {
        "name": kernel.fn.__name__,
        "shared_kib": binary.metadata.shared / 1024,
        "card_shared_kib": card.shared_kib,
        "programs_per_multiprocessor": triton.cdiv(grid[0], card.multiprocessors),
        "tensor_memory_columns": binary.metadata.tmem_size or 0,
        "warps": binary.metadata.num_warps,
        "uses_tensor_cores": "mma" in ptx,
        "has_two_byte_accesses": bool(re.search(r"(ld|st)\.global(\.(?!v\d)[\w:]+)*\.b16", ptx)),
        "has_16_byte_loads": "ld.global.v4" in ptx,
        "loads_ahead": "cp.async" in ptx,
        "needs_scratch_memory": binary.metadata.global_scratch_size > 0,
    }


def main(architecture, *scripts):
    architecture = int(architecture)
    card = _triton.Card(*CARDS[architecture], has_tma=architecture >= 90)
    variants = {}
    plain_run = JITFunction.run

    def compile_only(kernel, *args, grid, **kwargs):
        binary = plain_run(kernel, *args, grid=grid, **kwargs | {"warmup": True})
        variants[binary.hash] = describe(kernel, binary, grid, card)

    JITFunction.run = compile_only
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    _triton.describe_card = lambda device: card
    kernels.FUSED_MODULES["cpu"] = "gpu"
    for script in scripts:
        runpy.run_path(script)
    print(json.dumps(list(variants.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
