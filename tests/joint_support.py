"""What the tests of the RNN-T loss and the TDT loss share."""

import importlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from asr.ops import kernels
from asr.ops.joint_rnnt import cpu


def problem(frames, labels, width=12, classes=7, blank=0, durations=()):
    batch, most = len(frames), max(labels)
    rows = classes + len(durations)
    shapes = (batch, max(frames), width), (batch, most + 1, width), (rows, width), (rows,)
    targets = (torch.randint(1, classes, (batch, most)) + blank) % classes
    return [torch.randn(shape) for shape in shapes], [targets, torch.tensor(frames), torch.tensor(labels)]


def outcome(loss, floats, integers, device="cpu", **options):
    leaves = [x.detach().to(device).requires_grad_() for x in floats]
    values = loss(*leaves, *(x.to(device) for x in integers), **options)
    gradients = torch.autograd.grad(values, leaves, torch.linspace(-1, 2, len(values)).to(values))
    return [x.detach().cpu().float() for x in (values, *gradients)]


def assert_same(found, expected, tolerance=2e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def set_chunk(monkeypatch, device, elements):
    body = kernels.body("joint_rnnt", "asr.ops.joint_rnnt", device)
    if hasattr(body, "CHUNK_ELEMENTS"):
        monkeypatch.setattr(body, "CHUNK_ELEMENTS", elements)
        return
    if hasattr(body, "BLOCK_ELEMENTS"):
        monkeypatch.setitem(body.BLOCK_ELEMENTS, device.type, elements)
        return
    monkeypatch.setattr(body, "CHUNK_BYTES", 4 * elements)
    monkeypatch.setattr(body.gpu_hidden, "ROW_MULTIPLE", 16)
    tiles = importlib.import_module("asr.ops.joint_rnnt.gpu_tiles")
    monkeypatch.setattr(tiles, "FLOAT32_TILES", tiles.Tiles.all_alike(tiles.Tile(16, 16, 16, 4, 3)))


class Largest(TorchDispatchMode):
    """Notes the size of the largest tensor that an operator returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def check_the_bound_on_skipping(monkeypatch, loss, dtype, **options):
    """The CPU's backward pass leaves out many cells, and each moves the bias's gradient within the bound."""
    monkeypatch.setattr(cpu, "has_bf16_instructions", lambda _: True)
    (enc, pred, weight, bias), integers = problem([40], [15], durations=options.get("durations", ()))
    leaves = [enc.to(dtype), pred.to(dtype), (2 * weight).requires_grad_(), bias.requires_grad_()]
    values = loss(*leaves, *integers, **options)
    counts, scatter = [], cpu.scatter
    monkeypatch.setattr(
        cpu, "scatter", lambda d, chunk, *rest: counts.append(len(chunk.cells)) or scatter(d, chunk, *rest)
    )
    found = torch.autograd.grad(values, leaves[2:], retain_graph=True)
    monkeypatch.setattr(cpu, "NEGLIGIBLE_STEPS", 0.0)
    whole = torch.autograd.grad(values, leaves[2:])
    kept, cells = counts
    assert kept < 0.7 * cells and cells == 40 * 16
    threshold = {torch.float32: 2**-30, torch.bfloat16: 2**-14}[dtype]
    rounding = 1e-6 * whole[1].abs().sum()
    assert (found[1] - whole[1]).abs().sum() <= 4 * threshold * (cells - kept) + rounding
    assert (found[0] - whole[0]).norm() < 4 * torch.finfo(dtype).eps * whole[0].norm()
