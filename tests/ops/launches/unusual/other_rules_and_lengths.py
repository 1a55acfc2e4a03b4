"""Each rule of the optimizer in both dtypes, and the shortest and longest blocks of the edit distance."""

import torch

from asr import ops, optim

for width in 1, 3000:
    tokens = torch.ones(1, width, dtype=torch.int64)
    ops.edit_distance(tokens, tokens, torch.tensor([1]), torch.tensor([1]))
for rule in optim.Adam, optim.Lamb, optim.SgdMaxChange:
    params = [torch.ones(5, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    for param in params:
        param.grad = torch.ones_like(param)
    rule(params, 0.1).step()
