import torch

from asr.ops.norm_block import NormSettings, norm_block

x = torch.randn(1, 1, 1024, dtype=torch.bfloat16, requires_grad=True)
gain = torch.ones(1, 1, 1024)
bypass = torch.ones(1, 1, 1024, requires_grad=True)
settings = NormSettings(relu=True, bypass_scale=0.66, momentum=0.1, eps=1e-5)
norm_block(x, torch.ones(1, 1, 1), gain, bypass, *torch.ones(2, 1024), settings).sum().backward()
