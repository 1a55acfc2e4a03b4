"""Compile every Triton kernel for an H100, with no GPU, by running the ops with their launches turned into compiles.

Prints a JSON object: for each kernel, how many variants were compiled, and how many of them use 16-byte loads.
"""

import importlib
import json
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from asr import ops, optim
from asr.ops import _dispatch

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
_dispatch.body = lambda package, _: importlib.import_module(f"{package}.gpu")
optim.pipeline._ENGINES["cpu"] = "asr.optim._fused_gpu"

# Triton treats an integer argument of 1 as a constant, which makes a kernel of its own.
for dtype, width, classes, labels, dropout in (torch.bfloat16, 512, 1024, 70, 0.3), (torch.float32, 1, 2, 0, 0.0):
    shapes = (1, 3, width), (1, labels + 1, width), (classes, width), (classes,)
    floats = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    integers = torch.ones(1, labels, dtype=torch.int64), torch.tensor([3]), torch.tensor([labels])
    for monotonic in False, True:
        ops.joint_rnnt_loss(*floats, *integers, dropout=dropout, monotonic=monotonic).sum().backward()
    ops.ctc_loss(torch.randn(1, 3, classes, dtype=dtype), *integers)
for width in 1, 200, 3000:
    tokens = torch.ones(1, width, dtype=torch.int64)
    ops.edit_distance(tokens, tokens, torch.tensor([1]), torch.tensor([1]))
for rule in optim.Lamb, optim.SgdMaxChange:
    params = [torch.ones(5, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    for param in params:
        param.grad = torch.ones_like(param)
    rule(params, 0.1).step()
print(json.dumps({name: [len(variants), sum(variants.values())] for name, variants in compiled.items()}))
