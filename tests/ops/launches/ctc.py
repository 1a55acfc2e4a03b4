import torch

from asr import ops

logits = torch.randn(1, 3, 1024, requires_grad=True)
losses, _ = ops.ctc_loss(logits, torch.ones(1, 70, dtype=torch.int64), torch.tensor([3]), torch.tensor([70]))
losses.sum().backward()
