import torch

from asr import ops

for dtype, width, classes, labels, dropout in (torch.bfloat16, 512, 1024, 70, 0.3), (torch.float32, 1, 2, 0, 0.0):
    shapes = (1, 3, width), (1, labels + 1, width), (classes, width), (classes,)
    floats = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    integers = torch.ones(1, labels, dtype=torch.int64), torch.tensor([3]), torch.tensor([labels])
    for monotonic in False, True:
        ops.joint_rnnt_loss(*floats, *integers, dropout=dropout, monotonic=monotonic).sum().backward()
    ops.ctc_loss(torch.randn(1, 3, classes, dtype=dtype), *integers)
