"""The products in float32, which small models train in, and in which every model validates and decodes."""

import torch

from asr import ops
from asr.ops.lstm import LayerWeights, lstm

shapes = (2, 4, 512), (2, 3, 512), (1024, 512), (1024,)
floats = [torch.randn(shape, requires_grad=True) for shape in shapes]
integers = torch.ones(2, 2, dtype=torch.int64), torch.tensor([4, 3]), torch.tensor([2, 1])
ops.joint_rnnt_loss(*floats, *integers).sum().backward()

layers = [LayerWeights(*torch.nn.LSTM(1, 1024).all_weights[0])]
lstm(torch.randn(2, 3, 1), torch.tensor([3, 2]), layers).sum().backward()
