"""The TDT loss with the tokens of joint_tiles.py, so that some of its kernels serve again."""

import torch

from asr import ops

shapes = (1, 3, 512), (1, 71, 512), (1029, 512), (1029,)
floats = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
integers = torch.ones(1, 70, dtype=torch.int64), torch.tensor([3]), torch.tensor([70])
ops.joint_tdt_loss(*floats, *integers, blank=-1, sigma=0.02, dropout=0.3).sum().backward()
