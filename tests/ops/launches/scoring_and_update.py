import torch

from asr import ops, optim

tokens = torch.ones(1, 200, dtype=torch.int64)
ops.edit_distance(tokens, tokens, torch.tensor([1]), torch.tensor([1]))

param = torch.ones(5)
param.grad = torch.ones(5)
optim.SgdMaxChange([param], 0.1).step()
