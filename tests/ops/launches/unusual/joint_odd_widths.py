"""Widths that are no multiple of 16, as with a model of characters."""

import torch

from asr import ops

shapes = (1, 3, 100), (1, 71, 100), (29, 100), (29,)
floats = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
integers = torch.ones(1, 70, dtype=torch.int64), torch.tensor([3]), torch.tensor([70])
ops.joint_rnnt_loss(*floats, *integers, monotonic=True).sum().backward()
