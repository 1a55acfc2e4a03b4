import torch

from asr import ops

ops.ctc_loss(torch.randn(1, 3, 1024), torch.ones(1, 70, dtype=torch.int64), torch.tensor([3]), torch.tensor([70]))
