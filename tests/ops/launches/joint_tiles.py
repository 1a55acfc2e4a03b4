"""Every tile that the card can take, at MLPerf's widths."""

import torch

from asr import ops
from asr.ops.joint_rnnt import gpu

shapes = (1, 3, 512), (1, 71, 512), (1024, 512), (1024,)
floats = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
integers = torch.ones(1, 70, dtype=torch.int64), torch.tensor([3]), torch.tensor([70])
for name in gpu.usable_tiles(torch.device("cpu")):
    with gpu.using_tiles(name):
        ops.joint_rnnt_loss(*floats, *integers, dropout=0.3).sum().backward()
