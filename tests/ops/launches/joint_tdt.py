"""The TDT loss at Parakeet's widths."""

import torch

from asr import ops

shapes = (1, 3, 640), (1, 71, 640), (8198, 640), (8198,)
floats = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
integers = torch.ones(1, 70, dtype=torch.int64), torch.tensor([3]), torch.tensor([70])
ops.joint_tdt_loss(*floats, *integers, blank=-1, sigma=0.02, dropout=0.3).sum().backward()
