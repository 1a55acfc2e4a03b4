import torch

from asr.ops.norm_block import NormSettings, norm_block

for dtype, width, extras in (torch.bfloat16, 1024, True), (torch.float32, 1, False):
    x = torch.randn(1, 1, width, dtype=dtype, requires_grad=True)
    gain = torch.ones(1, 1, width) if extras else None
    bypass = torch.ones(1, 1, width, requires_grad=True) if extras else None
    settings = NormSettings(extras, 0.66, 0.1, 1e-5)
    norm_block(x, torch.ones(1, 1, 1), gain, bypass, *torch.ones(2, width), settings).sum().backward()
